"""AxolotlTrainer: Hugging Face's Trainer with every mixin."""

from contextlib import nullcontext
from typing import Any

from axo_core.model.packing import model_name
from axo_core.model.scoring import is_causal
from axo_core.trainer.arguments import AxolotlTrainingArguments, with_all_options
from axo_core.trainer.mixins.accelerator import AcceleratorMixin
from axo_core.trainer.mixins.checkpoint import CheckpointMixin
from axo_core.trainer.mixins.collation import CollationMixin
from axo_core.trainer.mixins.evaluation import EvaluationMixin
from axo_core.trainer.mixins.hub import HubMixin
from axo_core.trainer.mixins.loaders import LoaderMixin
from axo_core.trainer.mixins.loss import LossMixin
from axo_core.trainer.mixins.metrics import MetricsMixin
from axo_core.trainer.mixins.monitoring import MonitoringMixin
from axo_core.trainer.mixins.non_finite import NonFiniteMixin
from axo_core.trainer.mixins.optimizer import OptimizerMixin
from axo_core.trainer.mixins.orpo import OrpoMixin
from axo_core.trainer.mixins.position import DataPositionMixin
from axo_core.trainer.mixins.rng import RngLoaderMixin
from axo_core.trainer.mixins.sampling import SamplingMixin
from axo_core.trainer.mixins.scheduler import SchedulerMixin
from axo_core.trainer.mixins.sequence_parallel import SequenceParallelMixin
from axo_core.trainer.mixins.stream import StreamMixin
from axo_core.trainer.mixins.token_ids import TokenIdsMixin


class AxolotlTrainer(
    # A mixin that adds keys to a log comes before MonitoringMixin, which writes the log out.
    NonFiniteMixin,
    MetricsMixin,
    SchedulerMixin,
    OptimizerMixin,
    MonitoringMixin,
    CheckpointMixin,
    RngLoaderMixin,
    DataPositionMixin,
    StreamMixin,
    HubMixin,
    AcceleratorMixin,
    SequenceParallelMixin,
    EvaluationMixin,
    OrpoMixin,
    LossMixin,
    TokenIdsMixin,
    LoaderMixin,
    SamplingMixin,
    CollationMixin,
):
    """A Trainer that packs samples, fuses the loss and trains ORPO, with the same result in any layout.

    It takes the stock Trainer's arguments, and the keywords `eval_data_collator`, `bench_data_collator` and
    `dataset_tags`. docs/subclassing.md lists the hooks.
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

    def _check_setup(self) -> None:
        args = self.args
        stays_whole = any(getattr(self.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
        if args.uses_segments and args.n_gpu > 1 and not stays_whole:
            raise ValueError(
                f"Packed batches cannot be split by DataParallel, which plain `python` uses on {args.n_gpu} GPUs. "
                f"Launch with `torchrun --nproc-per-node {args.n_gpu} your_script.py` (or `torchrun --nproc-per-node "
                f"{args.n_gpu} -m axo_core train config.yaml`), or choose one GPU with CUDA_VISIBLE_DEVICES=0."
            )
        if (args.uses_segments or args.fused_loss) and not is_causal(self.model):
            raise ValueError(
                "sample_packing, orpo_alpha, fused_loss and sequence_parallel_degree need a causal language model, "
                f"and {model_name(self.model)} is not one."
            )
        if self.compute_loss_func is not None and (args.orpo_alpha is not None or args.fused_loss):
            option = "fused_loss" if args.orpo_alpha is None else "orpo_alpha"
            raise ValueError(f"compute_loss_func cannot go with {option}, which computes the loss in its own way.")
        if args.orpo_alpha is not None and args.sequence_parallel_degree > 1 and self._orpo_is_padded():
            raise ValueError(
                "This trainer overrides one of ORPO's helpers for padded logits, which need whole rows, so it cannot "
                "go with sequence_parallel_degree. Override orpo_compute_loss instead."
            )
