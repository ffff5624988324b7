"""What a model, an objective and the arguments must agree on before a run starts."""

import logging
from contextlib import nullcontext

from torch import nn

from axo_core.batch.dataset import Rows
from axo_core.batch.samplers import makes_trees
from axo_core.batch.trees import estimated_gain
from axo_core.data.vocabulary import is_readable
from axo_core.heads import score_layer
from axo_core.loss.runner import Runner, refuse_padding
from axo_core.model.structure import is_causal, model_name, routes_across_tokens
from axo_core.objectives import WITH_REFERENCE, WITH_SCALAR_HEAD
from axo_core.objectives.base import Objective
from axo_core.packing import MultipackBatchSampler

logger = logging.getLogger(__name__)


def check_second_models(objective: Objective, ref_model: nn.Module | None, teacher: nn.Module | None) -> None:
    if ref_model is not None and not objective.reference:
        raise ValueError(f"ref_model would have no effect without {WITH_REFERENCE}, grpo_beta or reference=True.")
    if teacher is not None and not objective.teacher:
        raise ValueError("teacher_model would have no effect without objective='distill'.")
    if teacher is None and objective.teacher and objective.is_online:
        raise ValueError("distill_on_policy needs teacher_model, to score what the student samples.")
    for name, model in (("ref_model", ref_model), ("teacher_model", teacher)):
        if score_layer(model) is not None:
            raise ValueError(f"{name} has a scalar head, and so gives no log-probabilities. Pass a language model.")


def check_head(objective: Objective, model: nn.Module) -> None:
    """Under the plain cross-entropy a classifier is left to the stock Trainer."""
    has_scalar_head = score_layer(model) is not None
    if objective.has_scalar_head and not has_scalar_head:
        raise ValueError(
            f"{objective.setting} needs a decoder with a scalar head, and {model_name(model)} is not one. Load a "
            "causal checkpoint with AutoModelForSequenceClassification.from_pretrained(name, num_labels=...)."
        )
    if objective.has_scalar_head and (objective.reference or objective.teacher or not objective.counts_groups):
        raise ValueError("An objective with a scalar head needs the unit GROUP or RESPONSE, and no second model.")
    if has_scalar_head and not (objective.has_scalar_head or objective.is_cross_entropy):
        raise ValueError(
            f"{objective.setting} needs a causal language model, and {model_name(model)} has a scalar head. Load it "
            f"with AutoModelForCausalLM, or set objective to {WITH_SCALAR_HEAD}."
        )


def check_setup(runner: Runner, gpus: int, sharing: int) -> None:
    """`gpus` are this one process's, and `sharing` the ranks between which accelerate splits the model or a row."""
    model, objective, demands = runner.model, runner.objective, runner.demands
    if demands.padding_free and not demands.packed:
        refuse_padding(demands.needs_padding)
    stays_whole = any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
    if demands.packed and gpus > 1 and not stays_whole:
        raise ValueError(
            f"Packed batches cannot be split by DataParallel, which plain `python` uses on {gpus} GPUs. "
            f"Launch with `torchrun --nproc-per-node {gpus} your_script.py` (or `torchrun --nproc-per-node "
            f"{gpus} -m axo_core train config.yaml`), or choose one GPU with CUDA_VISIBLE_DEVICES=0."
        )
    # With such a model only the stock loader and loss keep the ranks that share a row in step.
    if sharing > 1 and (demands.packed or not objective.is_cross_entropy):
        raise ValueError(
            f"{model_name(model)} is split between {sharing} ranks by tensor or context parallelism, which "
            "goes only with supervised fine-tuning on padded batches. For packing, sequence_parallel_degree or "
            "another objective, load it without tp_plan or tp_size, and shard it with FSDP2 or ZeRO 3."
        )
    if routes_across_tokens(model):
        raise ValueError(
            f"{model_name(model)} cannot learn the next token: its router picks a token's experts from later "
            "tokens and from other rows of the batch. Choose a Doge checkpoint without experts."
        )
    if (demands.packed or runner.asks_for_fusion) and not (is_causal(model) or objective.has_scalar_head):
        raise ValueError(
            "sample_packing, orpo_alpha, objective, fused_loss and sequence_parallel_degree need a causal "
            f"language model, and {model_name(model)} is not one. For a decoder with a scalar head, set objective to "
            f"{WITH_SCALAR_HEAD}."
        )
    if demands.needs_logits == "compute_loss_func" and (demands.fused_loss or not objective.is_cross_entropy):
        option = "fused_loss" if objective.is_cross_entropy else objective.setting
        raise ValueError(f"compute_loss_func cannot go with {option}, which computes the loss in its own way.")


def probe_early(runner: Runner) -> None:
    """So that a model which cannot do what the run asks is refused before any work."""
    # Sharded weights run only once their engine has started, and flash-attention only on its device and under
    # mixed precision. Those models are probed at the first step.
    attention = getattr(getattr(runner.model, "config", None), "_attn_implementation", None)
    if runner.has_engine or "flash" in str(attention):
        return
    # Weights of mixed types run only under autocast, which accelerate adds to the model when training starts.
    is_mixed = len({weight.dtype for weight in runner.model.parameters()}) > 1
    with runner.autocast() if is_mixed else nullcontext():
        runner.refresh()


def suggest_trees(runner: Runner, sampler: MultipackBatchSampler, dataset: Rows) -> None:
    scorer = runner.probed.scorers.get(runner.model)
    if scorer is None or scorer.why_no_trees() or makes_trees(sampler) or not is_readable(dataset):
        return
    gain = estimated_gain(dataset, sampler.batch_max_len)
    if gain > 1.3:
        logger.warning(
            "The samples share long prefixes: with tree_packing, %.1f× fewer tokens would be computed.", gain
        )
