"""Names and text as they are shown to users."""

# Compilation, gradient checkpointing and FSDP put these into names.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def plain_name(name: str) -> str:
    """A module's or a weight's name as the unwrapped model has it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def printable(text: object) -> str:
    """`text` on one line, with its control characters spelled out so that it cannot drive a terminal."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)


def plural(count: int, noun: str) -> str:
    """`1 step`, or `2,048 steps`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
