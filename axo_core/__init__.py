"""A fast, exact Trainer for fine-tuning language models.

Public names are imported on first use, so that the packer and `axo --help` never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from axo_core.import_notices import without_import_notices as _without_import_notices

if TYPE_CHECKING:
    from axo_core.batch.batch import Batch, ColumnKind
    from axo_core.batch.collator import PackedCollator
    from axo_core.batch.dataset import PackedDataset, get_dataset_lengths
    from axo_core.checkpoint.folders import newest_checkpoint
    from axo_core.cli.train import main
    from axo_core.data.prepare import prepare_dataset
    from axo_core.model.probes.isolation import enable_packing
    from axo_core.monitoring.callback import ThroughputCallback
    from axo_core.monitoring.flow import FlowCallback
    from axo_core.monitoring.live import LivePanelCallback
    from axo_core.monitoring.progress import ProgressLogCallback
    from axo_core.monitoring.recorder import RunStoreCallback
    from axo_core.monitoring.tracing import TracingCallback
    from axo_core.objectives.base import HeadKind, Objective, Scores, Statistic, Unit
    from axo_core.objectives.policy import Tokens, token_objective
    from axo_core.objectives.sequence import Responses, sequence_objective
    from axo_core.packing import MultipackBatchSampler, Packing, pack
    from axo_core.rollouts.decoding.generation import Completion, generate
    from axo_core.trainer.arguments import AxolotlTrainingArguments
    from axo_core.trainer.bench import MultipleChoiceCallback
    from axo_core.trainer.mixins.checkpoint import CheckpointMixin
    from axo_core.trainer.mixins.hub import HubMixin
    from axo_core.trainer.mixins.monitoring import MonitoringMixin, MonitoringOptions
    from axo_core.trainer.mixins.optimizer import OptimizerMixin, OptimizerOptions
    from axo_core.trainer.mixins.position import DataPositionMixin
    from axo_core.trainer.mixins.rng import RngLoaderMixin
    from axo_core.trainer.mixins.scheduler import SchedulerMixin, SchedulerOptions
    from axo_core.trainer.mixins.sequence_parallel import SequenceParallelMixin, SequenceParallelOptions
    from axo_core.trainer.trainer import AxolotlTrainer

_NAMES = {
    "batch.batch": "Batch ColumnKind",
    "batch.collator": "PackedCollator",
    "batch.dataset": "get_dataset_lengths PackedDataset",
    "checkpoint.folders": "newest_checkpoint",
    "cli.train": "main",
    "data.prepare": "prepare_dataset",
    "model.probes.isolation": "enable_packing",
    "monitoring.callback": "ThroughputCallback",
    "monitoring.flow": "FlowCallback",
    "monitoring.live": "LivePanelCallback",
    "monitoring.progress": "ProgressLogCallback",
    "monitoring.recorder": "RunStoreCallback",
    "monitoring.tracing": "TracingCallback",
    "objectives.base": "HeadKind Objective Scores Statistic Unit",
    "objectives.policy": "Tokens token_objective",
    "objectives.sequence": "Responses sequence_objective",
    "packing": "pack Packing MultipackBatchSampler",
    "rollouts.decoding.generation": "Completion generate",
    "trainer.arguments": "AxolotlTrainingArguments",
    "trainer.bench": "MultipleChoiceCallback",
    "trainer.mixins.checkpoint": "CheckpointMixin",
    "trainer.mixins.hub": "HubMixin",
    "trainer.mixins.monitoring": "MonitoringMixin MonitoringOptions",
    "trainer.mixins.optimizer": "OptimizerMixin OptimizerOptions",
    "trainer.mixins.position": "DataPositionMixin",
    "trainer.mixins.rng": "RngLoaderMixin",
    "trainer.mixins.scheduler": "SchedulerMixin SchedulerOptions",
    "trainer.mixins.sequence_parallel": "SequenceParallelMixin SequenceParallelOptions",
    "trainer.trainer": "AxolotlTrainer",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _without_import_notices():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
