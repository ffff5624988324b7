"""Runs DeepSpeed and FSDP2 on CPU processes, with the configs that the examples ship, and says which one is in use."""

import json
import os
from contextlib import contextmanager
from unittest import mock

import yaml
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.paths import ROOT

EXAMPLES = ROOT / "examples" / "distributed"


@contextmanager
def engine(name):
    """Yields the arguments that select this engine."""
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        if name == "ddp":
            yield {}
        elif name == "fsdp2":
            config = yaml.safe_load((EXAMPLES / "fsdp2.yaml").read_text())
            with mock.patch.object(AcceleratorState, "__init__", _promoting(AcceleratorState.__init__)):
                yield {"fsdp": config["fsdp"], "fsdp_config": {**config["fsdp_config"], "limit_all_gathers": True}}
        else:
            import deepspeed
            from transformers.integrations.deepspeed import unset_hf_deepspeed_config

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take minutes to compile
            config = json.loads((EXAMPLES / f"{name}.json").read_text())
            config["zero_optimization"] |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
            if name == "zero3":  # or weights this small would stay whole on every rank
                config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
            yield {"deepspeed": config}
            unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)


def _promoting(original):
    """accelerate turns a job into an FSDP one only on accelerators."""

    def __init__(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    return __init__


def in_use(trainer):
    wrapped = trainer.model_wrapped
    if isinstance(wrapped, DistributedDataParallel):
        return "ddp"
    if hasattr(wrapped, "zero_optimization_stage"):
        stage = int(wrapped.zero_optimization_stage())
        partitioned = any(p.numel() == 0 for p in wrapped.parameters())
        return f"zero{stage}" if partitioned == (stage == 3) else "deepspeed, wrongly partitioned"
    return "fsdp2" if any(isinstance(p, DTensor) for p in wrapped.parameters()) else "none"
