"""Says, as an adapter is saved, if it holds more than the plain LoRA that vLLM and llama.cpp apply."""

import logging
import os
import shlex
from pathlib import Path

from axo_core.checkpoint.model_files import ADAPTER_CONFIG, INIT_KWARGS, TRAINED_PARTS
from axo_core.checkpoint.records import read_json
from axo_core.names import printable

logger = logging.getLogger(__name__)
# Each key of peft's config, with what it means and the engines that do not apply it.
_BEYOND_LORA = {
    "trainable_token_indices": ("it trains the embeddings of single tokens", "vLLM and llama.cpp"),
    "modules_to_save": ("it trains whole modules", "vLLM and llama.cpp"),
    "use_dora": ("it uses DoRA", "vLLM and llama.cpp"),
    "use_rslora": ("it uses rsLoRA's scale", "llama.cpp"),
}


def warn_if_it_needs_merging(folder: Path) -> None:
    if not (folder / ADAPTER_CONFIG).exists() or (folder / TRAINED_PARTS).exists():  # no merge takes in such parts
        return
    config = read_json(folder / ADAPTER_CONFIG)
    found = [reason for key, reason in _BEYOND_LORA.items() if config.get(key)]
    if (folder / INIT_KWARGS).exists():
        found.append(("it needs model_init_kwargs", "vLLM and llama.cpp"))
    if found and config.get("peft_type") == "LORA":
        name = os.path.normpath(folder)
        logger.warning(
            "%s cannot load this adapter, because %s. To serve it, merge it: %s",
            max((engines for _, engines in found), key=len),
            " and ".join(reason for reason, _ in found),
            printable(shlex.join(["axo", "merge", name, f"{os.path.abspath(name) if name == '.' else name}-merged"])),
        )
