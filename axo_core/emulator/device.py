"""Registers the device `emu` with torch. Its tensors are plain ones, and the CPU's kernels compute them.

Code takes the paths that it takes on an accelerator, but for those that ask for CUDA by name. torch cannot forget a
device, so only a process that was started for the purpose may call `install`.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from transformers import TrainingArguments

from axo_core.emulator.arguments import map_tensors, tensors_in
from axo_core.emulator.memory import Memory, on_host

NAME = "emu"
Compute = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]  # runs an operation on CPU tensors
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = (aten.index, aten.index_put_, aten._index_put_impl_)
# torch hands a Python kernel a number for one of their tensors, and does not take that number back.
_GIVEN_NUMBERS = (aten.remainder.Tensor, aten.fmod.Tensor, aten.bitwise_and.Tensor, aten.bitwise_or.Tensor)
_IN_HALF_PRECISION = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "scaled_dot_product_attention")
_IN_FLOAT32 = ("softmax.int", "log_softmax.int", "layer_norm", "rsqrt", "exp", "log", "pow.Tensor_Scalar")
# Only a GPU has these. They run where a test has given the CPU a stand-in, or where no values are computed.
GPU_ATTENTION = (
    aten._flash_attention_forward.default,
    aten._flash_attention_backward.default,
    aten._efficient_attention_forward.default,
    aten._efficient_attention_backward.default,
)
_WITHOUT_CPU_KERNEL = (
    aten.copy_.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.addmm.dtype_out,
    aten._grouped_mm.default,
)
_registrations: list[torch.library.Library] = []  # torch drops a library's kernels with the library


class _Module(_DummyBackendModule):
    """`torch.emu`. Random numbers come from the CPU's generator."""

    def device_count(self) -> int:
        return 2

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)

    def is_available(self) -> bool:
        return False  # or libraries would ask for streams and pinned memory


def compute_values(operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operation is aten.addmm.dtype_out:  # a GPU adds a half-precision matmul to float32, and a CPU does not
        *operands, dtype = args
        return torch.addmm(*(operand.to(dtype) for operand in operands), **kwargs)
    if operation is aten.histc.default:  # and counts integers, as for a router
        return operation(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


def install(compute: Compute = compute_values) -> Memory:
    """Make `emu:0` and `emu:1`, and the first accelerate's device. Returns the count of their memory."""
    memory = Memory()
    _setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)  # torch would have a backward thread for the first device only
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    torch.serialization.register_package(0, lambda _: None, _loaded)  # type: ignore[arg-type]
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _registrations.extend([kernels, fallbacks])

    run = partial(_run, memory, compute)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            operation = _operation(name.removeprefix("aten::"))
            only_describes = operation.is_view or operation.overloadpacket is aten.set_
            kernel = partial(operation.redispatch, _CPU) if only_describes else partial(run, operation)
            kernels.impl(operation, kernel, "PrivateUse1")
    for operation in (*_WITHOUT_CPU_KERNEL, *GPU_ATTENTION):
        kernels.impl(operation, partial(run, operation), "PrivateUse1")
    kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")  # so `.to` keeps weights tied
    kernels.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_IN_HALF_PRECISION, *_IN_FLOAT32):
        kernels.impl(name, partial(_autocast, _operation(name), name in _IN_FLOAT32), "AutocastPrivateUse1")
    return memory


def place(args: TrainingArguments) -> None:
    """Move arguments to the first device. They are made with `use_cpu`, as transformers knows no bfloat16 on others."""
    vars(args)["_setup_devices"] = torch.device(NAME, 0)


def _loaded(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    """For `torch.load`, which would ask the device for an allocator."""
    if not location.startswith(NAME):
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()


def _operation(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    operation: OpOverload = getattr(getattr(aten, packet), overload or "default")
    return operation


def _run(memory: Memory, compute: Compute, operation: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    if operation in _GIVEN_NUMBERS:
        args = tuple(x if isinstance(x, Tensor) else torch.tensor(x, device="cpu") for x in args)
    device = _device_of_result(operation, args, kwargs)
    originals: dict[int, Tensor] = {}
    resizable: list[tuple[Tensor, Tensor]] = []

    def lend(tensor: Tensor) -> Tensor:
        host = tensor if tensor.is_cpu else on_host(tensor)
        if not (tensor.is_cpu or tensor.numel()):  # an empty output, for which the kernel finds the memory
            host = host.clone()
            resizable.append((tensor, host))
        originals[id(host)] = tensor
        return host

    def take(host: Tensor) -> Tensor:
        return originals[id(host)] if id(host) in originals else memory.adopt(host, device, operation.__name__)

    host_args, host_kwargs = map_tensors(lend, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = compute(operation, host_args, host_kwargs)
    for tensor, host in resizable:
        if host.shape != tensor.shape:
            storage = memory.adopt(host, device, operation.__name__).untyped_storage()
            tensor.set_(storage, 0, host.shape, host.stride())
    return map_tensors(take, result)


def _device_of_result(operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    """As on CUDA, only a copy, a number on the host and indices on the host may meet another device's tensors."""
    tensors = list(tensors_in((args, kwargs)))
    if operation is aten.copy_.default:
        tensors = tensors[:1]
    elif operation.overloadpacket in _TAKE_HOST_INDICES:
        host_indices = {id(index) for index in args[1] if index is not None and index.is_cpu}
        tensors = [tensor for tensor in tensors if id(tensor) not in host_indices]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {found}.")
    device: torch.device = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
    return device


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """A fused kernel, as a GPU has. On a device that it does not know, torch would hold every score."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    if dropout_p or query.shape[-1] != value.shape[-1]:
        results = aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)
    else:
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        results = fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=options.get("scale"))
    output: Tensor = results[0]
    return output


def _autocast(operation: OpOverload, widens: bool, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.float32 if widens else torch.get_autocast_dtype(NAME)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = map_tensors(cast, (args, kwargs))
        return operation(*args, **kwargs)
