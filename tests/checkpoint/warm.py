"""What the parent of the forked jobs does once: it trains a step, which loads all that is imported on first use."""

import gc
import os
import tempfile
from contextlib import suppress

import torch.distributed.checkpoint.state_dict  # noqa: F401
from accelerate.state import AcceleratorState, GradientState

from axo_core import MultipackBatchSampler
from tests.checkpoint.runs import LENGTHS, axolotl_trainer, small_model
from tests.training import with_lora

os.environ["DS_ACCELERATOR"] = "cpu"
with suppress(ImportError):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would take minutes to compile.

with tempfile.TemporaryDirectory() as folder:
    axolotl_trainer(folder, model=with_lora(small_model()), max_steps=1).train()
# Or every rank would compile, or load, the code that balances ranks.
list(MultipackBatchSampler(lengths=LENGTHS * 2, batch_max_len=24, num_replicas=2, rank=0))
AcceleratorState._reset_state(reset_partial_state=True)
GradientState._reset_state()
gc.freeze()  # The Trainer collects garbage as it starts; in a fork that would copy every page.
gc.set_threshold(50_000)
