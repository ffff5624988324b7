"""The benchmark of sequence parallelism counts a kernel's calls, so it must follow the attention backend."""

import runpy

import torch

from axo_core import PackedCollator, enable_packing
from tests.paths import ROOT
from tests.tiny import tiny_model


def test_it_counts_the_operations_of_causal_attention():
    measure = runpy.run_path(str(ROOT / "benchmarks" / "sequence_parallel.py"))["measure"]
    model = enable_packing(tiny_model(num_hidden_layers=1))
    held, operations = measure(model, PackedCollator()([{"input_ids": torch.arange(n)} for n in (20, 9)]))
    assert held > 0
    assert operations == 2 * model.config.num_attention_heads * model.config.head_dim * (20**2 + 9**2)
