"""Makes `fsdp` and `fsdp_config` take effect, or says that they have none."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import patch_environment

from axo_core.options import as_mapping

_FSDP_1_AND_2 = """
    version cpu_offload auto_wrap_policy min_num_params transformer_layer_cls_to_wrap cpu_ram_efficient_loading
    state_dict_type activation_checkpointing reshard_after_forward xla xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings
"""
_FSDP_1 = "forward_prefetch backward_prefetch use_orig_params sync_module_states limit_all_gathers"
_FSDP_KEYS = {*_FSDP_1_AND_2.split(), *_FSDP_1.split()}


@contextmanager
def fsdp_set_up(args: Any) -> Iterator[None]:
    """Wraps transformers' reading of the arguments, which starts the process group."""
    if not args.fsdp:
        yield
        return
    config = as_mapping(args.fsdp_config)
    for key in ("offload_params", "fsdp_offload_params"):  # accelerate's and Axolotl's name for it
        if key in config:
            config["cpu_offload"] = config.pop(key) or config.get("cpu_offload", False)
            args.fsdp_config = config
    # Offloaded gradients are reduced on the CPU, and accelerate adds gloo to NCCL only if its launcher's variables ask.
    offloads = config.get("cpu_offload") or config.get("fsdp_cpu_offload") or "offload" in str(args.fsdp)
    with patch_environment(**({"accelerate_use_fsdp": "true", "fsdp_offload_params": "true"} if offloads else {})):
        yield


def check_fsdp_options(args: Any) -> None:
    """`fsdp=False` may leave its settings behind."""
    by_launcher = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if args.fsdp is None and args.fsdp_config and not by_launcher:
        raise ValueError("fsdp_config would have no effect without fsdp. Set fsdp=True, or remove fsdp_config.")
    unread = sorted(args.fsdp_config.keys() - _FSDP_KEYS) if args.fsdp else []
    if unread:
        warnings.warn(f"These keys of fsdp_config have no effect: {', '.join(unread)}.", stacklevel=4)
