"""Hides the notices of other libraries that a user cannot act on. Most come as transformers imports optional ones."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

# They are about devices and kernels that the run does not use, or are addressed to torchao's authors or to us.
_HARMLESS = {
    "DeepSpeed": re.compile("Setting accelerator to CPU"),
    "bitsandbytes.backends.cpu.ops": re.compile("Failed to load CPU gemm_4bit_forward"),
    "kernels._internals.hf_hub": re.compile("Skipping publisher .* 'kernels-community/quantization-bitsandbytes'"),
    "torchao": re.compile(r"Failed to load .*_C_(mxfp8|cutlass_90a)\."),
    "torch.utils._pytree": re.compile(r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass"),
    "transformers.trainer_utils": re.compile("The tokenizer has new PAD/BOS/EOS tokens(?!.*bos_token_id)"),
    "transformers.modeling_utils": re.compile(r"The new (embeddings|lm_head weights) will be initialized from a multi"),
}


@contextmanager
def without_import_notices() -> Iterator[None]:
    matters = partial(_matters)  # an object of this block's own, since blocks may be nested
    for name in _HARMLESS:
        logging.getLogger(name).addFilter(matters)
    try:
        yield
    finally:
        for name in _HARMLESS:
            logging.getLogger(name).removeFilter(matters)


def _matters(record: logging.LogRecord) -> bool:
    return not _HARMLESS[record.name].match(record.getMessage())
