"""Optional dependencies."""

from importlib.util import find_spec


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
            f"{needed_for} needs {module}, which is not installed. "
            f'In the axo-core checkout, run: pip install ".[{extra}]"'
        )
