"""What monitoring adds to a training step.

    python benchmarks/monitoring_overhead.py

The model has one weight, so a step is nearly all Trainer and callbacks. Output goes to a pseudo-terminal, and spans
and metrics through the OTLP exporter to a receiver on loopback. Times are CPU time of the whole process, so they
include the threads that draw, store and export; the contenders alternate, and the median is quoted.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import torch
from opentelemetry import trace
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from axo_core import MonitoringMixin, MonitoringOptions
from axo_core.monitoring.otel import configure_from_environment
from axo_core.monitoring.panel import PanelDisplay
from axo_core.monitoring.screen import REDRAW_SECONDS, Screen
from axo_core.monitoring.store import open_store


@dataclass
class Arguments(MonitoringOptions, TrainingArguments):
    pass


class OneWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, attention_mask):
        return {"loss": self.weight.square().sum()}


class Stopwatch(TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        self.started = time.process_time()


class Accept(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


def far_ends(server, terminal):
    """The collector and the terminal's reader, in a process of their own as they would be."""
    Thread(target=server.serve_forever, daemon=True).start()
    with suppress(OSError):
        while os.read(terminal, 1 << 16):
            pass


def build(name, folder, steps, logging_steps):
    options = {"max_steps": steps, "logging_steps": logging_steps, "per_device_train_batch_size": 1}
    options |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "dataloader_pin_memory": False}
    batch = {"input_ids": torch.ones(1, 512, dtype=torch.long), "attention_mask": torch.ones(1, 512, dtype=torch.long)}
    parts = {"train_dataset": [{}] * steps, "data_collator": lambda rows: dict(batch)}
    if name.startswith("axo"):
        if name == "axo, everything on":
            options |= {"run_store": f"{folder}/runs.db", "tracing": True}
        return MonitoringMixin(OneWeight(), Arguments(folder, progress="panel", **options), **parts)
    if name == "stock, bar and tensorboard":
        options["report_to"] = "tensorboard"
    trainer = Trainer(OneWeight(), TrainingArguments(folder, disable_tqdm=name == "silent", **options), **parts)
    trainer.remove_callback(PrinterCallback)
    return trainer


def step_ms(name, steps, logging_steps):
    with tempfile.TemporaryDirectory() as folder:
        trainer, stopwatch = build(name, folder, steps, logging_steps), Stopwatch()
        trainer.add_callback(stopwatch)
        trainer.train()
        trace.get_tracer_provider().force_flush()
        spent = time.process_time() - stopwatch.started
        if getattr(trainer.args, "run_store", None):
            with open_store(Path(trainer.args.run_store)) as store:
                assert len(store.curve(store.runs()[0].id, "loss")) == steps // logging_steps
    return 1000 * spent / steps


def frame_ms():
    display = PanelDisplay("run")
    for step in range(200):
        display.update(step=step, total_steps=200, epoch=0.5, loss=1 / (step + 1), lr=1e-4, grad_norm=1.0, speed=9e3)
    screen, started = Screen(display.render), time.process_time()
    for _ in range(100):
        screen.stop()  # draws one frame
    return 10 * (time.process_time() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    server, (reading_end, writing_end) = HTTPServer(("127.0.0.1", 0), Accept), os.openpty()
    multiprocessing.get_context("fork").Process(target=far_ends, args=(server, reading_end), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "TERM": "xterm-256color"}
    os.environ["NO_PROXY"] = "127.0.0.1"
    configure_from_environment()

    names = ["silent", "stock, bar", "stock, bar and tensorboard", "axo, panel and log file", "axo, everything on"]
    gc.freeze()  # or a full collection of the imported modules lands on whichever contender is running
    times = {(name, every): [] for every in (1, 10) for name in names}
    with open(writing_end, "w", closefd=False) as terminal, redirect_stdout(terminal), redirect_stderr(terminal):
        for name in names:
            step_ms(name, 20, 1)
        for _ in range(options.rounds):
            for (name, every), found in times.items():
                found.append(step_ms(name, options.steps, every))
        frame = frame_ms()

    silent = statistics.median(times["silent", 1])
    print(f"CPU ms added to a step of a silent stock Trainer ({silent:.2f} ms); median (range) of {options.rounds}")
    print(f"{'':<30}{'logging every step':<26}every 10 steps")
    for name in names[1:]:
        cells = []
        for every in (1, 10):
            added = [ours - base for ours, base in zip(times[name, every], times["silent", every], strict=True)]
            cells.append(f"{statistics.median(added):.2f} ({min(added):.2f} to {max(added):.2f})".ljust(26))
        print(f"{name:<30}{''.join(cells)}".rstrip())
    share = frame / 1000 / REDRAW_SECONDS
    print(f"A frame of the panel takes {frame:.1f} ms in its own thread, so at most {share:.1%} of one core.")


if __name__ == "__main__":
    main()
