"""Hides the notices that torchao logs as it is imported, which transformers does wherever it is installed."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

# The first is about kernels that float8 training does not use, and the second is addressed to torchao's authors.
_HARMLESS = {
    "torchao": re.compile(r"Failed to load .*_C_(mxfp8|cutlass_90a)\."),
    "torch.utils._pytree": re.compile(r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass"),
}


@contextmanager
def without_import_notices() -> Iterator[None]:
    for name in _HARMLESS:
        logging.getLogger(name).addFilter(_matters)
    try:
        yield
    finally:
        for name in _HARMLESS:
            logging.getLogger(name).removeFilter(_matters)


def _matters(record: logging.LogRecord) -> bool:
    return not _HARMLESS[record.name].match(record.getMessage())
