"""Makes a classifier give its head's result at every token, and not at one token a row, for one call at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from axo_core.heads import score_layer
from axo_core.model.hooks import Keywords
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.structure import model_name, text_config
from axo_core.overrides import shadowed


class ScalarHead:
    """The state of one score layer. Outside `serving` the model works as before."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._capture = layer.register_forward_hook(self._take).id
        self._is_serving = self._gives_states = False
        self._values: Tensor | None = None

    @staticmethod
    def of(model: nn.Module) -> "ScalarHead":
        """The head of `model`, which is the outermost module below DDP or DeepSpeed."""
        layer = score_layer(model)
        assert layer is not None
        if "_axo_scalar_head" not in vars(layer):
            vars(layer)["_axo_scalar_head"] = ScalarHead(layer)
        head: ScalarHead = vars(layer)["_axo_scalar_head"]
        if head._publish not in model._forward_hooks.values():
            model.register_forward_hook(head._publish, prepend=True, with_kwargs=True)
        return head

    @contextmanager
    def serving(self, model: nn.Module, states: bool = False) -> Iterator[None]:
        """The model's `logits` are then [rows, tokens, labels], or with `states` what the layer reads."""
        self._layer._forward_hooks.move_to_end(self._capture)  # type: ignore[attr-defined]  # after ZeRO 3's hook
        self._is_serving, self._gives_states = True, states
        config = text_config(model)
        try:
            # The model still picks a token of each row, which goes unused, and refuses to without a padding token.
            with shadowed(config, pad_token_id=getattr(config, "pad_token_id", None) or 0):
                yield
        finally:
            self._is_serving, self._values = False, None

    def _take(self, layer: nn.Module, args: tuple[Tensor, ...], values: Tensor) -> None:
        if self._is_serving:
            self._values = args[0] if self._gives_states else values

    def _publish(self, model: nn.Module, args: object, kwargs: Keywords, output: dict[str, object]) -> None:
        """Put the result in the model's output, where DDP and FSDP look for the graph."""
        if self._values is not None:
            output["logits"] = self._values
        elif "segments" in kwargs and not self._is_serving:
            raise PackingError(
                f"{model_name(model)} was called on a packed row, and would give one result for all its samples. For "
                "a loss of your own, pass an Objective with `head = HeadKind.SCALAR` as objective=."
            )
