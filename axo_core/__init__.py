"""A fast, exact Trainer for fine-tuning language models.

Public names are imported on first use, so that the packer and `axo --help` never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from axo_core.checkpoint.folders import newest_checkpoint
    from axo_core.cli.train import main
    from axo_core.data.collator import PackedCollator
    from axo_core.data.dataset import PackedDataset, get_dataset_lengths
    from axo_core.data.prepare import prepare_dataset
    from axo_core.model.packing import enable_packing
    from axo_core.monitoring.callback import ThroughputCallback
    from axo_core.monitoring.flow import FlowCallback
    from axo_core.monitoring.live import LivePanelCallback
    from axo_core.monitoring.progress import ProgressLogCallback
    from axo_core.monitoring.recorder import RunStoreCallback
    from axo_core.monitoring.tracing import TracingCallback
    from axo_core.packing import MultipackBatchSampler, Packing, pack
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

_HOMES = {
    "pack": "packing",
    "Packing": "packing",
    "MultipackBatchSampler": "packing",
    "get_dataset_lengths": "data.dataset",
    "PackedDataset": "data.dataset",
    "PackedCollator": "data.collator",
    "prepare_dataset": "data.prepare",
    "enable_packing": "model.packing",
    "AxolotlTrainer": "trainer.trainer",
    "AxolotlTrainingArguments": "trainer.arguments",
    "OptimizerMixin": "trainer.mixins.optimizer",
    "OptimizerOptions": "trainer.mixins.optimizer",
    "SchedulerMixin": "trainer.mixins.scheduler",
    "SchedulerOptions": "trainer.mixins.scheduler",
    "HubMixin": "trainer.mixins.hub",
    "SequenceParallelMixin": "trainer.mixins.sequence_parallel",
    "SequenceParallelOptions": "trainer.mixins.sequence_parallel",
    "RngLoaderMixin": "trainer.mixins.rng",
    "newest_checkpoint": "checkpoint.folders",
    "CheckpointMixin": "trainer.mixins.checkpoint",
    "DataPositionMixin": "trainer.mixins.position",
    "MonitoringMixin": "trainer.mixins.monitoring",
    "MonitoringOptions": "trainer.mixins.monitoring",
    "ThroughputCallback": "monitoring.callback",
    "FlowCallback": "monitoring.flow",
    "ProgressLogCallback": "monitoring.progress",
    "LivePanelCallback": "monitoring.live",
    "RunStoreCallback": "monitoring.recorder",
    "TracingCallback": "monitoring.tracing",
    "MultipleChoiceCallback": "trainer.bench",
    "main": "cli.train",
}
__all__ = [
    "AxolotlTrainer",
    "AxolotlTrainingArguments",
    "CheckpointMixin",
    "DataPositionMixin",
    "FlowCallback",
    "HubMixin",
    "LivePanelCallback",
    "MonitoringMixin",
    "MonitoringOptions",
    "MultipackBatchSampler",
    "MultipleChoiceCallback",
    "OptimizerMixin",
    "OptimizerOptions",
    "PackedCollator",
    "PackedDataset",
    "Packing",
    "ProgressLogCallback",
    "RngLoaderMixin",
    "RunStoreCallback",
    "SchedulerMixin",
    "SchedulerOptions",
    "SequenceParallelMixin",
    "SequenceParallelOptions",
    "ThroughputCallback",
    "TracingCallback",
    "enable_packing",
    "get_dataset_lengths",
    "main",
    "newest_checkpoint",
    "pack",
    "prepare_dataset",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
