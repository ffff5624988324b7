"""The processor of Pixtral and Mistral 3, where torchvision is not installed.

transformers' module for it imports one function from a module that needs torchvision. That module's twin for Pillow
has the function too, and stands in for it during the import.
"""

import sys
from importlib import import_module
from typing import Any

_HOME = "transformers.models.pixtral"


def _own_class() -> Any:
    replaced = f"{_HOME}.image_processing_pixtral"
    sys.modules[replaced] = import_module(f"{_HOME}.image_processing_pil_pixtral")
    try:
        return import_module(f"{_HOME}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[replaced]


class PixtralProcessor(_own_class()):  # type: ignore[misc]
    """It is saved under transformers' name, and a loader's worker imports it from here."""
