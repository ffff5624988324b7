"""Further settings for the Accelerator, and float8 and compilation through them."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from accelerate.utils import AORecipeKwargs, DistributedDataParallelKwargs, TorchDynamoPlugin
from torch import nn
from transformers import Trainer, TrainingArguments

from axo_core.extras import require_extra
from axo_core.model.patches.compile import compile_layers, decoder_layers
from axo_core.options import option


@dataclass
class AcceleratorOptions:
    fp8: bool = option(False, "Multiply in float8, through torchao. Use with torch_compile.")


class AcceleratorSetup(Trainer):
    def additional_accelerator_args(self, fp8: bool | None = None, **kwargs: Any) -> dict[str, Any]:
        """Keywords for `Accelerator`. A handler in `kwargs_handlers` replaces only the Trainer's of its type."""
        if not fp8:
            return {}
        require_extra("torchao", "fp8", "fp8")
        from torchao.float8 import Float8LinearConfig

        # A packed row has any number of tokens, and float8 matmuls need multiples of 16.
        recipe = AORecipeKwargs(Float8LinearConfig(pad_inner_dim=True), partial(_takes_float8, self))
        return {"mixed_precision": "fp8", "kwargs_handlers": [recipe]}

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        stock = super()._build_accelerator_args(**kwargs)
        if self.args.ddp_find_unused_parameters is None and _checkpoints_reentrantly(self.model, self.args):
            # DDP's search cannot see into such a layer. It would call its weights unused, and then get their gradients.
            for handler in stock.get("kwargs_handlers") or ():
                if isinstance(handler, DistributedDataParallelKwargs):
                    handler.find_unused_parameters = False
        fp8 = getattr(self.args, "fp8", False)
        further = self.additional_accelerator_args(fp8=fp8) or {}
        handlers = {type(h): h for settings in (stock, further) for h in settings.get("kwargs_handlers") or ()}
        emulated = any(getattr(getattr(handler, "config", None), "emulate", False) for handler in handlers.values())
        if fp8 and not emulated and not _has_float8(self.args.device):
            raise ValueError(
                f"fp8 needs a GPU of compute capability 8.9 or higher (Ada, Hopper or later), but this run is on "
                f"{self.args.device}. Use bf16 instead."
            )
        if self._zero_3_prevents_compiling():
            warnings.warn(
                "torch_compile is off for this run: ZeRO 3's hooks break the graph at every weight, and would be "
                "compiled again and again. Use FSDP2, ZeRO 2, or DeepSpeed's own `deepcompile`.",
                stacklevel=2,
            )
        if self._compiles_layers() or self._zero_3_prevents_compiling():
            stock["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        return {**stock, **further, "kwargs_handlers": list(handlers.values())}

    def _compiles_layers(self) -> bool:
        packed = getattr(self, "_trains_on_segments", False) and not self._zero_3_prevents_compiling()
        return bool(self.args.torch_compile and packed and self.model is not None and decoder_layers(self.model))

    def _zero_3_prevents_compiling(self) -> bool:
        plugin = getattr(self.args, "deepspeed_plugin", None)
        if not self.args.torch_compile or plugin is None or plugin.zero_stage != 3:
            return False
        return not plugin.deepspeed_config.get("compile", {}).get("deepcompile")

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = cast(Any, super())._prepare_for_training(*args, **kwargs)
        if self._compiles_layers():
            compile_layers(prepared[0], backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode)
        return prepared

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled:
            # Without a reduction after each micro-batch, every rank holds the whole model's gradients until the step.
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = (
                self.args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
            ).get("sync_each_batch", True)
        running = str(self.accelerator.distributed_type.value)
        for name, engine in (("deepspeed", "DEEPSPEED"), ("fsdp", "FSDP")):
            if getattr(self.args, name) and running != engine:  # accelerate says nothing
                warnings.warn(
                    f"`{name}` has no effect: accelerate runs this job as {running}, and shards nothing. It needs a "
                    "launcher such as torchrun and, for FSDP, GPUs.",
                    stacklevel=2,
                )


def _checkpoints_reentrantly(model: nn.Module | None, args: TrainingArguments) -> bool:
    settings: list[dict[str, Any]]
    if args.activation_checkpointing:
        settings = [cast(dict[str, Any], args.activation_checkpointing_kwargs or {})]  # JSON has been parsed by now
    else:  # it may be on already, as after peft's `prepare_model_for_kbit_training`
        modules = model.modules() if isinstance(model, nn.Module) else ()
        checkpointed = [module for module in modules if getattr(module, "gradient_checkpointing", False)]
        functions = [getattr(module, "_gradient_checkpointing_func", None) for module in checkpointed]
        settings = [function.keywords for function in functions if isinstance(function, partial)]
    # transformers makes it non-reentrant if no setting is given. Otherwise torch's default holds.
    of_torch = [{key: each[key] for key in each.keys() - {"every_n_layers", "offload"}} for each in settings]
    return any(each and each.get("use_reentrant") is not False for each in of_torch)


def _has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _takes_float8(trainer: Any, layer: nn.Module, name: str) -> bool:
    """Plain linear layers of a size that the kernels take, but for adapters, routers and the output layer."""
    head = trainer.model.get_output_embeddings()
    precise = "lora_" in name or name.endswith((".gate", ".router")) or (head is not None and layer in head.modules())
    return type(layer) is nn.Linear and layer.in_features % 16 == 0 and layer.out_features % 16 == 0 and not precise
