"""Optional dependencies."""

import sys
from importlib.util import find_spec

# As in pyproject.toml. A message names these packages and never `axo-core[...]`, which no index has. They are not read
# from the installed metadata, because a checkout also runs without being installed.
EXTRAS = {
    "peft": ["peft>=0.22"],
    "bitsandbytes": ["bitsandbytes>=0.50", "peft>=0.22"],
    "deepspeed": ["deepspeed>=0.20", "ninja"],
    "fp8": ["torchao"],
    "math": ["math-verify>=0.9"],
    "vision": ["pillow>=11.3"],
    "plot": ["matplotlib"],
    "tracing": ["opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"],
    "vllm": ["trl[vllm]"],
    "bench": ["lightbinpack", "matplotlib"],
    "docs": ["zensical>=0.1.1"],
}


class MissingExtraError(ValueError, ImportError):
    """An option was set whose optional dependency is not installed."""


def require_extra(module: str, extra: str, needed_for: str) -> None:
    """Raise, with the command that installs `extra`, unless `module` can be imported."""
    try:
        found = find_spec(module) is not None
    except ModuleNotFoundError:
        found = False
    if not found:
        raise MissingExtraError(
            f"{needed_for} needs {module}, which is not installed. Run: {install_command(*EXTRAS[extra])}"
        )


def install_command(*requirements: str) -> str:
    """A command that installs into this interpreter's environment, from any folder and without activating it."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    # An environment without pip was most likely made by uv.
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return " ".join([installer, *(f'"{requirement}"' for requirement in requirements)])
