"""The check of a kernel against plain operations, before it first meets a shape, a dtype, a device or a rule."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from axo_core.attention.backend import Attention, without_autocast
from axo_core.attention.blocks import Block, Blocks, Rule
from axo_core.attention.plain import PLAIN
from axo_core.devices import forked_rng

# Returns the output, and the log-sum-exp if it has one.
Run = Callable[[Tensor, Tensor, Tensor, Blocks, Rule], Sequence[Tensor]]
Takes = Callable[[Tensor, Tensor, Blocks, Rule], bool]

LAYOUTS = (
    [Block(9, ((0, 9),)), Block(1, ((9, 10),)), Block(20, ((10, 30),))],  # samples
    [Block(17, ((0, 17),)), Block(13, ((0, 6), (17, 30))), Block(8, ((0, 3), (30, 38)), causal=False)],  # copied keys
    [Block(140, ((0, 140),)), *(Block(2, ((0, 135), (end - 2, end))) for end in range(142, 160, 2))],  # shared keys
)
faults: dict[tuple[Hashable, ...], str | None] = {}
without_values = {"meta"}  # the types of device on which there is nothing to compare


def fault_of(name: str, run: Run, takes: Takes, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> str | None:
    """What is wrong with a kernel on tensors like these, or None. A fault gives a warning when it is found."""
    if query.device.type in without_values:
        return None
    # A short window or chunk and a low cap stand for any, so that they act on the small input.
    rule = replace(rule, window=rule.window and 5, chunk=rule.chunk and 7, softcap=rule.softcap and 2.0)
    case = (name, query.device, query.dtype, query.shape[1:], key.shape[1:], value.shape[1:], rule)
    if case not in faults:
        layouts = [blocks for blocks in map(Blocks, LAYOUTS) if takes(query, value, blocks, rule)]
        try:
            # Gradient checkpointing expects the same saved tensors and operations on its second pass, so hide these.
            with (
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.autograd.set_multithreading_enabled(False),  # which the line above turns on, whatever it was
                torch.enable_grad(),
                without_autocast(query.device),
                forked_rng(query.device),
                torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
            ):
                errors = [error for blocks in layouts for error in _errors(run, query, key, value, blocks, rule)]
                error = float(torch.stack(errors).max())
            faults[case] = None if error < 0.03 else f"differs from plain operations by {error:.0%}"
        except torch.OutOfMemoryError:
            raise
        except Exception as raised:  # a kernel that cannot be built or launched may raise anything
            faults[case] = f"raised {type(raised).__name__}: {str(raised).strip().partition(chr(10))[0]}"
        if faults[case]:
            warnings.warn(f"{name} {faults[case]}. Attention falls back to the next backend.", stacklevel=2)
    return faults[case]


def _errors(run: Run, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> list[Tensor]:
    """The relative errors of the results and of each gradient, on random tensors with the heads of these."""
    assert rule.scale is not None
    generator = torch.Generator().manual_seed(0)
    heads = (query.shape[1:], key.shape[1:], value.shape[1:], (query.shape[1], value.shape[2]))
    tensors = [torch.randn(blocks.queries, *shape, generator=generator, device="cpu") for shape in heads]
    tensors[0] /= rule.scale * query.shape[-1] ** 0.5  # scores of about 1, whatever the model's scale
    *inputs, grad_output = (x.to(query.device, query.dtype) for x in tensors)

    def results(attend: Run, dtype: torch.dtype, rule: Rule) -> list[Tensor]:
        """The three gradients, the output, and any log-sum-exp."""
        q, k, v = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
        outputs = attend(q, k, v, blocks, rule)
        gradients = torch.autograd.grad(outputs[0], (q, k, v), grad_output.to(dtype))
        return [x.detach().float() for x in (*gradients, *outputs)]

    without_dropout = replace(rule, dropout=0.0)
    found = results(run, query.dtype, without_dropout)
    expected = results(_plainly, torch.float32, without_dropout)
    errors = [(mine - theirs).norm() / theirs.norm() for mine, theirs in zip(found, expected, strict=False)]
    if rule.dropout:
        # The output is linear in the values, so these sums agree for each head if both passes drop the same weights.
        _, _, grad_value, output, *_ = results(run, query.dtype, rule)
        by_key, by_query = grad_value * inputs[2], output * grad_output
        difference = by_key.sum((0, 2)) - by_query.unflatten(1, (key.shape[1], -1)).sum((0, 2, 3))
        errors.append(difference.norm() / by_query.norm())
    return errors


def _plainly(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Sequence[Tensor]:
    return Attention(PLAIN, blocks, rule)(query, key, value)
