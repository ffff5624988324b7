"""A fast, exact Trainer for fine-tuning language models.

Public names are imported on first use, so that the packer and `axo --help` never load torch.
"""

from importlib import import_module
from typing import Any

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
