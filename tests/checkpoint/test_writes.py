"""A file is whole or absent, a failed write is one message, and a held signal comes later."""

import os
import resource
import signal

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from axo_core.checkpoint.folders import tidy
from axo_core.checkpoint.signals import holding_signals
from axo_core.checkpoint.writes import FailedWriteError, explaining_failed_write, whole_file
from tests.checkpoint.jobs import attempt, fork
from tests.tiny import tiny_tokenizer

WRITERS = {
    "safetensors": lambda path: save_file({"x": np.zeros(4096)}, path),
    "torch": lambda path: torch.save(torch.zeros(4096), path),
    "tokenizers": lambda path: tiny_tokenizer().backend_tokenizer.save(str(path)),
    "python": lambda path: path.write_bytes(bytes(4096)),
}


def write_without_room(path, writer):
    with explaining_failed_write(path, "Make room."), whole_file(path) as place:
        WRITERS[writer](place)


def fail_with_each_library(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    for writer in WRITERS:
        with pytest.raises(FailedWriteError, match=r"Could not write .*the disk is full.*Make room\.$"):
            write_without_room(path, writer)


def test_a_failed_write_is_one_message_and_keeps_the_earlier_file(tmp_path):
    (tmp_path / "file").write_text("earlier")
    fork(fail_with_each_library, tmp_path / "file")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "earlier"}


def test_another_fault_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"), explaining_failed_write(tmp_path, ""):
        raise RuntimeError("shapes differ")


def die_in_mid_write(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    write_without_room(path, "safetensors")


def test_what_a_kill_in_mid_write_leaves_is_cleared(tmp_path):
    assert attempt(die_in_mid_write, tmp_path / "file")[0][0] == -signal.SIGXFSZ
    assert list(tmp_path.iterdir())
    tidy(tmp_path)
    assert not list(tmp_path.iterdir())


def write_through_a_signal(path):
    with holding_signals("finishing"):
        os.kill(os.getpid(), signal.SIGTERM)
        path.touch()


def test_a_held_signal_takes_effect_after_the_block(tmp_path):
    assert attempt(write_through_a_signal, tmp_path / "file")[0][0] == -signal.SIGTERM
    assert (tmp_path / "file").exists()
