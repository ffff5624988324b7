"""Under FSDP2 only the first rank reads the weights. accelerate then sends each other rank its shard."""

from typing import cast

from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from transformers import PreTrainedConfig, TrainingArguments

from axo_core.loading.options import ModelOptions

_KEY = "cpu_ram_efficient_loading"


def prefer_one_loader(
    args: TrainingArguments, options: ModelOptions, config: PreTrainedConfig, tokens: list[int]
) -> None:
    """Turn that on, unless `fsdp_config` decides."""
    fsdp_config = cast(dict[str, object], args.fsdp_config)  # the arguments have read a file's name into its content
    if args.fsdp_plugin_args is None or _KEY in fsdp_config or not _can_broadcast(args, options):
        return
    # accelerate unties all weights on the way, and restores only the ties that transformers knows of.
    adapts_embeddings = options.adapter_path or options.lora_modules_to_save or options.lora_target_modules or tokens
    if not (options.use_peft and adapts_embeddings and getattr(config.get_text_config(), "tie_word_embeddings", True)):
        fsdp_config[_KEY] = args.fsdp_plugin_args[_KEY] = True


def loads_weights(args: TrainingArguments, options: ModelOptions) -> bool:
    """Whether this rank reads the weights."""
    broadcast = args.fsdp_plugin_args and args.fsdp_plugin_args.get(_KEY) and _can_broadcast(args, options)
    return args.process_index == 0 or not broadcast


def _can_broadcast(args: TrainingArguments, options: ModelOptions) -> bool:
    if args.fsdp_plugin_args["fsdp_version"] != 2 or options.quantised:
        return False
    # accelerate runs DDP in FSDP's place on some devices, and only its state says which.
    plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
    sharded = Accelerator(fsdp_plugin=plugin).distributed_type == DistributedType.FSDP
    AcceleratorState._reset_state()
    return bool(sharded)
