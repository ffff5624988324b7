"""The shipped configs, through the command line."""

import json
import socket

import pytest

from axo_core import main
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.launch import launch
from tests.parallel.engines import EXAMPLES, engine, in_use
from tests.paths import ROOT


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("base"))
    flags = ["--model_name_or_path", model, "--dataset", ROOT / "examples/data/chat.jsonl", "--max_seq_length", 512]
    return lambda config, folder: [*map(str, [EXAMPLES / config, *flags, "--max_steps", 2, "--output_dir", folder])]


def steps_logged(folder):
    return [
        log["step"] for log in map(json.loads, (folder / "logging.jsonl").read_text().splitlines()) if "loss" in log
    ]


def train_each(commands):
    used = []
    for name, command in commands.items():
        with engine(name):  # only its preparations: the config supplies the arguments
            used.append(in_use(main(argv=command)))
    return used


def test_each_engines_config_trains(words, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    configs = {"ddp": "ddp.yaml", "fsdp2": "fsdp2.yaml", "zero2": "deepspeed.yaml"}
    commands = {name: words(config, tmp_path / name) for name, config in configs.items()}
    assert fork(train_each, commands, ranks=2) == [list(configs)] * 2
    assert all(steps_logged(tmp_path / name) == [1, 2] for name in configs)


def test_the_config_that_splits_rows_trains(words, tmp_path):
    assert fork(train_each, {"ddp": words("sequence_parallel.yaml", tmp_path)}, ranks=2) == [["ddp"]] * 2
    assert steps_logged(tmp_path) == [1, 2]


@pytest.mark.slow  # repeats the test above and test_ranks_that_start_together_prepare_once
def test_accelerate_launch_splits_rows_and_prepares_the_data_once(words, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # --multi_gpu is how accelerate starts several processes without MPI, on a CPU too.
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port]
    cache = tmp_path / "cache"
    output = launch(
        1,
        *launcher,
        "-m",
        "axo_core",
        "train",
        *words("sequence_parallel.yaml", tmp_path / "run"),
        env={"HF_DATASETS_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""},
    ).stdout
    assert steps_logged(tmp_path / "run") == [1, 2]
    assert output.count("rows read") == len(list(cache.rglob("*.arrow"))) == 1
