"""What the chat template of an Axolotl config means here."""

import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger
from axo_core.data.readers.text import read_text

OWN_TEMPLATE = "tokenizer_default"
# Unlike our built-in chatml, Axolotl's writes no start token.
_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_PHI_TURN = "{{ '<|' ~ turn.role ~ '|>\\n' ~ turn.content ~ '<|end|>\\n' }}"
_WRITTEN = {
    "chatml": _CHATML,
    "nemotron_h": _CHATML,
    "phi_3": (
        "{{ bos_token }}{% for turn in messages if turn.role != 'tool' %}"
        "{% if turn.role == 'assistant' %}{{ turn.content ~ '<|end|>\\n' }}{% else %}" + _PHI_TURN + "{% endif %}"
        "{{ '<|assistant|>\\n' if turn.role == 'user' }}{% endfor %}"
    ),
    "phi_35": (
        "{% for turn in messages if turn.role != 'tool' and (turn.content or turn.role != 'system') %}"
        + _PHI_TURN
        + "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
    ),
}
# Axolotl's name for a model's template, and the file in which TRL ships one that renders the same.
_SHIPPED = {
    "aya": "cohere",
    "cohere": "cohere",
    "gemma": "gemma",
    "gemma3": "gemma3",
    "gemma3n": "gemma3",
    "gemma4": "gemma4_v9",
    "gemma4_unified": "gemma4_v9",
    "llama3": "llama3",
    "mistral_v1": "mistral",
    "qwen2_vl": "qwen2_5_vl",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3",
    "qwen_25": "qwen2_5",
}
_DIFFER_ON_IMAGES = ("gemma", "gemma3n", "llama3", "mistral_v1", "qwen3", "qwen3_5")
_ASK_OTHERWISE = ("qwen3", "qwen3_5")  # their generation prompt differs, which no finished conversation has


def template_of(name: str | None, jinja: str | None) -> str | None:
    """A name, or Jinja text."""
    if jinja and name in (None, "jinja"):
        return read_text(jinja) if os.path.isfile(jinja) else jinja
    return name


def convert_template(
    ledger: Ledger, base: BaseModel, rendered: Mapping[str, str], default: str, method: str, has_images: bool
) -> None:
    """`rendered` has the template of each source whose tokens depend on one."""
    name = next(iter(rendered.values()), default)
    for key, other in rendered.items():
        if other != name:
            ledger.lose(f"{key}.chat_template", "one template serves all sources")
    if name.startswith(f"{OWN_TEMPLATE}_fallback_"):
        has_own = base.tokenizer is not None and base.tokenizer.chat_template
        name = OWN_TEMPLATE if has_own else name.partition("_fallback_")[2]
    text = ledger.result["chat_template"] = _text_of(name, ledger.templates, method, has_images)
    if text is None and name != OWN_TEMPLATE:
        report = ledger.lose if rendered else ledger.note
        report("chat_template", f"the tokenizer's own is used. For Axolotl's {name}, pass --templates")


def _text_of(name: str, folder: Path | None, method: str, has_images: bool) -> str | None:
    if "{{" in name or "{%" in name:
        return name
    name = name.lower()
    for path in folder.glob("*.jinja") if folder else ():
        if path.stem == name:
            return read_text(path)
    if (has_images and name in _DIFFER_ON_IMAGES) or (method not in ("sft", "reward") and name in _ASK_OTHERWISE):
        return None
    if name in _SHIPPED:
        return (files("trl") / "chat_templates" / f"{_SHIPPED[name]}.jinja").read_text(encoding="utf-8")
    return _WRITTEN.get(name)
