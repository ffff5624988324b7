"""Run under torchrun by test_trainer.py. Each case leaves its files in a folder of its own."""

import gc
import sys
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from axo_core import (
    AxolotlTrainer,
    AxolotlTrainingArguments,
    ProgressLogCallback,
    RunStoreCallback,
    TracingCallback,
)
from axo_core.monitoring import meter
from tests.monitoring.rig import At, Clock, make, stock
from tests.tiny import tiny_model, token_rows

LENGTHS = [3, 17, 5, 29, 11, 2, 23, 7, 13, 19, 31, 4, 30, 28, 27, 26]
PACKED = {"sample_packing": True, "max_seq_length": 32, "save_strategy": "steps", "save_steps": 3, "logging_steps": 2}


def axolotl(folder, data=None, **options):
    fixed = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "use_cpu": True, "report_to": "none"}
    arguments = AxolotlTrainingArguments(str(folder), dataloader_pin_memory=False, **fixed | options)
    return AxolotlTrainer(tiny_model(), arguments, train_dataset=data or token_rows(LENGTHS))


def main(root):
    gc.collect = lambda: 0
    store = root / "runs.db"
    axolotl(root / "packed", run_store=store, **PACKED).train()
    axolotl(root / "split", sequence_parallel_degree=2, **PACKED).train()

    meter.perf_counter = clock = Clock()
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def log_on_one_rank(control):
        if trainer.is_world_process_zero():
            trainer.log({"alone": 1})

    callbacks = [TracingCallback(tracer_provider=provider), At(1, log_on_one_rank)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "clock": clock}
    trainer = make(root / "padded", LENGTHS, callbacks=callbacks, logging_steps=2, eval_strategy="epoch", **options)
    trainer.train()
    assert bool(exporter.get_finished_spans()) == trainer.is_world_process_zero()
    assert trainer.state.log_history[-1]["num_consume_token"] == sum(LENGTHS)

    # The stock Trainer tells its callbacks nothing of this error, so only the exit can mark the run.
    callbacks = [ProgressLogCallback("none"), RunStoreCallback(store), At(2, OSError(), "on_epoch_end")]
    try:
        stock(root / "stock", *callbacks, lengths=LENGTHS, **options).train()
    except OSError:
        trainer.end()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
