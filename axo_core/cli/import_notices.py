"""Hides the notices that optional libraries log as they are imported, which transformers does if they are there."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

# The first two are about kernels that training does not use, and the third is addressed to torchao's authors.
_HARMLESS = {
    "bitsandbytes.backends.cpu.ops": re.compile("Failed to load CPU gemm_4bit_forward"),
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
