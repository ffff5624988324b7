"""Runs every CUDA test and benchmark with this Python, and installs nothing but a folder of wheels.

    python3 gpu/check.py --wheels .wheels --out results          # all stages, the most valuable first
    python3 gpu/check.py --wheels .wheels --out results speed    # one stage, which ends within 8 minutes
    python3 gpu/check.py --rehearse                              # on a CPU, at tiny sizes

Each path ends as passed, failed, or not run, and is added to results.jsonl at once. The status is 1 if one failed.
"""

import argparse
import gc
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 450
ALL_SKIPPED = 77  # a child's status


class Check(NamedTuple):
    """Test files and functions, or a benchmark's command. `tiny` is added to that command in a rehearsal."""

    command: str
    needs: str = ""
    tiny: str = ""


class PassedTests:
    """A plugin that counts them, since pytest's status is also 0 where it has skipped every test."""

    count = 0

    def pytest_runtest_logreport(self, report) -> None:
        self.count += report.when == "call" and report.passed


def training(name: str, needs: str = "") -> Check:
    return Check(f"tests/gpu/test_training.py::test_{name}", f"datasets peft {needs}")


def methods(*names: str) -> Check:
    return Check(" ".join(f"tests/gpu/test_methods.py::test_{name}" for name in names), "datasets peft trl PIL")


def attention(*names: str, needs: str = "") -> Check:
    return Check(" ".join(f"tests/gpu/test_attention.py::test_{name}" for name in names), needs)


def throughput(options: str, needs: str = "", tiny: str = "") -> Check:
    return Check(
        f"benchmarks/training_throughput.py --model llama-1b --steps 12 --rounds 1 {options}",
        f"datasets peft trl {needs}",
        f"--model llama-tiny --steps 1 --batch-size 2 --max-seq-length 32 {tiny}",
    )


STAGES = {
    "kernels": {
        "flash attention": attention("flash", "flash_with_sinks", "flash_with_narrow_values", "flash_with_dropout"),
        "memory-efficient attention": attention("efficient", "efficient_with_wide_heads"),
        "the Triton loss kernel": Check("tests/kernels/test_on_device.py tests/kernels/test_matmul.py", "triton"),
        "the Triton distillation kernel": Check("tests/kernels/test_soft.py", "triton"),
        "the Triton layer kernels": Check("tests/kernels/test_layers.py", "triton"),
    },
    "training": {
        "bf16": training("bf16"),
        "fp16": training("fp16"),
        "float32": training("float32"),
        "host syncs and bad labels": training("host"),
        "offloaded activations": training("offload"),
        "a split model": training("split_model"),
        "device generators": training("generators"),
        "generation": Check("tests/gpu/test_generation.py", "datasets peft"),
        "NCCL on one rank": training("nccl"),
    },
    "methods": {
        "the default layout, and passes": training("default_layout"),
        "model families": methods("families"),
        "reward models, classifiers and KTO": methods("heads"),
        "images, with a frozen and a trained tower": methods("images"),
        "the command": methods("command"),
        "running out of memory": methods("out_of_memory"),
    },
    "online": {
        "GRPO": methods("grpo"),
        "rollout_func, and a reward model as the reward": methods("rollout_func", "a_reward_model_as_the_reward"),
        "agents, and on-policy distillation": methods("agents", "distilling_episodes"),
        "GRPO on images": methods("grpo_on_images"),
    },
    "speed": {
        "SFT": throughput("--batch-size 16 --against stock-grouped trl-grouped"),
        "LoRA": throughput("--batch-size 16 --lora --against stock-grouped trl-grouped"),
        "DPO": throughput("--batch-size 8 --task dpo --lora --against trl-grouped"),
    },
    "flex": {
        "FlexAttention": attention("flex_with_a_soft_cap", "flex_with_a_window_over_trees", needs="triton"),
    },
    "extras": {
        "torch_compile": training("torch_compile"),
        "float8": training("float8", "torchao"),
        "flash-attention": training("flash_attention", "flash_attn"),
        "QLoRA": training("qlora", "bitsandbytes"),
    },
    "vllm": {
        "TRL's adapter, with a stand-in": Check("tests/gpu/test_vllm.py::test_a_stand_in", "datasets peft trl"),
        "vLLM in the training process": Check("tests/gpu/test_vllm.py::test_vllm_itself", "datasets peft trl vllm"),
    },
    "losses": {
        "the fused loss": Check(
            "benchmarks/fused_loss.py --rounds 1", "", "--tokens 512 --hidden 8 --vocab-size 64 --only axo torch"
        ),
        "the distillation loss": Check(
            "benchmarks/distillation_loss.py --hidden 2048 --rounds 1", "", "--hidden 8 --vocab-size 64"
        ),
    },
    "more-speed": {
        "ORPO": throughput("--batch-size 8 --task orpo --against trl-grouped"),
        "distillation": throughput(
            "--batch-size 8 --task distill --teacher llama-1b --against trl-grouped", tiny="--teacher llama-tiny"
        ),
    },
    "compiled-speed": {
        "SFT compiled, and in float8": throughput(
            "--batch-size 16 --against axo-compiled axo-fp8", "torchao", "--against axo-compiled"
        ),
    },
}


def prepare(wheels: Path | None, rehearse: bool, scratch: Path) -> None:
    """The wheels go into a folder of their own, so the machine's environment stays as it is."""
    folders = [str(ROOT), str(ROOT / "kernels"), str(ROOT / "benchmarks")]
    if wheels is not None:
        if not (files := sorted(wheels.glob("*.whl"))):
            sys.exit(f"{wheels} has no wheels. `make wheels` builds that folder.")
        folders.append(str(scratch / "site"))
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", folders[-1]]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *files], check=True)
    sys.path[:0] = folders
    os.environ.pop("PYTEST_ADDOPTS", None)  # which could leave tests out
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ.update(AXO_GPU_CHECK="rehearsal" if rehearse else "cuda", PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_CACHE=str(scratch / "datasets"))
    if rehearse:
        os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        # A process that has imported these may be forked only where there is no GPU.
        slow = "axo_core.trainer.trainer peft.tuners.lora.bnb trl.trainer.sft_trainer deepspeed pytest tests.tiny"
        multiprocessing.set_forkserver_preload(slow.split())
        return
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # with several in sight, one process would use DataParallel
    describe = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    if subprocess.run([sys.executable, "-c", describe], stderr=subprocess.DEVNULL).returncode:
        sys.exit(f"{sys.executable} has no torch that sees a CUDA device. --rehearse runs on a CPU.")


def child(words: list[str], log: Path, rehearse: bool) -> None:
    gc.freeze()  # or each train() would walk all that was imported
    os.setsid()  # so that its own children can be ended with it
    os.chdir(ROOT)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644), stream)
    print("\n$", *words)
    multiprocessing.set_start_method("fork" if rehearse else "spawn", force=True)
    if words[0].startswith("tests/"):
        import pytest

        passed = PassedTests()
        status = int(pytest.main(["-q", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider", *words], [passed]))
        sys.exit(status if status or passed.count else ALL_SKIPPED)
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def outcome(check: Check, log: Path, rehearse: bool, deadline: float) -> tuple[str, str]:
    is_test = check.command.startswith("tests/")
    if missing := [name for name in [*check.needs.split(), *["pytest"] * is_test] if find_spec(name) is None]:
        return "not run", f"missing: {', '.join(missing)}"
    words = f"{check.command} {check.tiny * rehearse}".split()
    job = multiprocessing.get_context("forkserver").Process(target=child, args=(words, log, rehearse))
    job.start()
    try:
        job.join(max(0, deadline - time.monotonic()))
        status = job.exitcode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.kill()
        job.join()
    if status is None:
        return "failed", f"its stage passed {STAGE_SECONDS} s"
    if status == ALL_SKIPPED:
        return "not run", "its tests are not for this device"
    return ("failed", f"status {status}; see {log}") if status else ("passed", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--wheels", type=Path, help="the folder from `make wheels`, for libraries that are lacking")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu"), help="for results.jsonl and a log a stage")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and tiny sizes, and allow fallbacks")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"{unknown.pop()!r} is no stage; choose from {', '.join(STAGES)}")
    options.out.mkdir(parents=True, exist_ok=True)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.wheels, options.rehearse, Path(scratch))
        for stage in options.stages or STAGES:
            deadline = time.monotonic() + STAGE_SECONDS
            for name, check in STAGES[stage].items():
                start = time.monotonic()
                result, why = outcome(check, options.out.resolve() / f"{stage}.log", options.rehearse, deadline)
                record = {"stage": stage, "path": name, "result": result, "why": why, "rehearsal": options.rehearse}
                with (options.out / "results.jsonl").open("a") as file:
                    print(json.dumps({**record, "seconds": round(time.monotonic() - start, 1)}), file=file)
                print(f"{stage}: {name}: {result}" + (f" ({why})" if why else ""), flush=True)
                results.append(result)
    return int("failed" in results)


if __name__ == "__main__":
    sys.exit(main())
