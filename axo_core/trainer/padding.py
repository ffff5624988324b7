"""What in a trainer's setup needs padded batches to reach the model as they are, whatever the model could take."""

from torch import nn

from axo_core.model.structure import is_causal, unwrapped
from axo_core.trainer.arguments import AxolotlTrainingArguments


def why_padding_is_needed(
    args: AxolotlTrainingArguments,
    model: nn.Module,
    tensor_degree: int = 1,
    has_loss_func: bool = False,
    is_compiled: bool = False,
    has_own_step: bool = False,
) -> str | None:
    """The parameters with a default are known only once the trainer is made.

    Args:
        is_compiled: whether accelerate compiles the whole model.
        has_own_step: whether a subclass overrides the loss or `training_step`.
    """
    # Neither our fused operations nor torch's attention kernels have a second derivative.
    is_eager = getattr(getattr(unwrapped(model), "config", None), "_attn_implementation", None) == "eager"
    may_differentiate_twice = has_own_step and is_eager and args.padding_free is None
    sharing = max(tensor_degree, getattr(args.parallelism_config, "non_data_parallel_size", 1))
    is_compiled = is_compiled or hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None) is not None
    obstacles = {
        "the model is not a causal language model": not is_causal(unwrapped(model)),
        "DataParallel splits a batch by its rows": args.n_gpu > 1,
        "tensor or context parallelism splits the model": sharing > 1,
        "compute_loss_func needs logits": has_loss_func,
        "label_smoothing_factor needs logits": args.label_smoothing_factor,
        "NEFTune draws its noise for padded rows": args.neftune_noise_alpha,
        "the model is compiled as a whole": is_compiled or args.device.type == "xla",
        "with eager attention, the trainer's own step may take a second derivative": may_differentiate_twice,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)
