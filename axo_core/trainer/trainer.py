"""AxolotlTrainer: Hugging Face's Trainer with every mixin."""

from contextlib import nullcontext
from typing import Any

from axo_core.model.structure import is_causal, model_name, routes_across_tokens
from axo_core.objectives.sft import Sft
from axo_core.trainer.accelerator import AcceleratorSetup
from axo_core.trainer.arguments import AxolotlTrainingArguments, with_all_options
from axo_core.trainer.dataloaders import Dataloaders
from axo_core.trainer.diagnosis import ExactnessReport
from axo_core.trainer.exactness import check_exactness
from axo_core.trainer.metrics import Metrics
from axo_core.trainer.mixins.checkpoint import CheckpointMixin
from axo_core.trainer.mixins.hub import HubMixin
from axo_core.trainer.mixins.monitoring import MonitoringMixin
from axo_core.trainer.mixins.optimizer import OptimizerMixin
from axo_core.trainer.mixins.position import DataPositionMixin
from axo_core.trainer.mixins.rng import RngLoaderMixin
from axo_core.trainer.mixins.scheduler import SchedulerMixin
from axo_core.trainer.non_finite import NonFiniteGuard
from axo_core.trainer.objective_setup import ObjectiveSetup
from axo_core.trainer.orpo_compat import OrpoHooks


class AxolotlTrainer(
    NonFiniteGuard,
    # The loss half. Whatever adds keys to a log comes before MonitoringMixin, which writes the log out.
    OrpoHooks,
    ObjectiveSetup,
    Metrics,
    SchedulerMixin,
    OptimizerMixin,
    MonitoringMixin,
    CheckpointMixin,
    RngLoaderMixin,
    DataPositionMixin,
    HubMixin,
    AcceleratorSetup,
    Dataloaders,  # the loader half
):
    """A Trainer that packs samples, fuses the loss and trains several objectives, exactly in any layout.

    It takes the stock Trainer's arguments, and the keywords `objective`, `ref_model`, `teacher_model`,
    `eval_data_collator`, `bench_data_collator` and `dataset_tags`. docs/subclassing.md lists the hooks.
    """

    args: AxolotlTrainingArguments

    def __init__(self, model: Any = None, args: Any = None, *rest: Any, **kwargs: Any) -> None:
        super().__init__(model, with_all_options(args), *rest, **kwargs)
        self._check_setup()
        # Sharded weights run only once their engine has started, and flash-attention only on its device and under
        # mixed precision. Those models are probed at the first step.
        attention = getattr(getattr(self.model, "config", None), "_attn_implementation", None)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled or "flash" in str(attention)):
            # Weights of mixed types run only under autocast, which accelerate adds to the model when training starts.
            with self.accelerator.autocast() if len({p.dtype for p in self.model.parameters()}) > 1 else nullcontext():
                self._check_model(self.model)

    def check_exactness(self) -> ExactnessReport:
        """Compare this trainer's gradient on a few of its samples in layouts that must agree, and print the result.

        All ranks must call it together. It changes neither weights, optimizer, random state, metrics nor files.
        """
        return check_exactness(self)

    def _check_setup(self) -> None:
        args = self.args
        stays_whole = any(getattr(self.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
        if self._uses_segments and args.n_gpu > 1 and not stays_whole:
            raise ValueError(
                f"Packed batches cannot be split by DataParallel, which plain `python` uses on {args.n_gpu} GPUs. "
                f"Launch with `torchrun --nproc-per-node {args.n_gpu} your_script.py` (or `torchrun --nproc-per-node "
                f"{args.n_gpu} -m axo_core train config.yaml`), or choose one GPU with CUDA_VISIBLE_DEVICES=0."
            )
        # With such a model only the stock loader and loss keep the ranks that share a row in step.
        sharing = max(self.get_tp_size(), getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1))
        if sharing > 1 and (self._uses_segments or not isinstance(self._get_objective(), Sft)):
            raise ValueError(
                f"{model_name(self.model)} is split between {sharing} ranks by tensor or context parallelism, which "
                "goes only with supervised fine-tuning on padded batches. For packing, sequence_parallel_degree or "
                "another objective, load it without tp_plan or tp_size, and shard it with FSDP2 or ZeRO 3."
            )
        if (self._uses_segments or self._fuses) and not is_causal(self.model):
            raise ValueError(
                "sample_packing, orpo_alpha, objective, fused_loss and sequence_parallel_degree need a causal "
                f"language model, and {model_name(self.model)} is not one."
            )
        if routes_across_tokens(self.model):
            raise ValueError(
                f"{model_name(self.model)} cannot learn the next token: its router picks a token's experts from later "
                "tokens and from other rows of the batch. Choose a Doge checkpoint without experts."
            )
        objective = self._get_objective()
        if self.compute_loss_func is not None and (args.fused_loss or not isinstance(objective, Sft)):
            option = "fused_loss" if isinstance(objective, Sft) else objective.setting
            raise ValueError(f"compute_loss_func cannot go with {option}, which computes the loss in its own way.")
