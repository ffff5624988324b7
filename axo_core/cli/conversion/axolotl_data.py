"""What the datasets and the chat template of an Axolotl config mean here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger, as_dataset
from axo_core.data.chat.messages import read_messages
from axo_core.data.chat.template import Template, resolve_template

_OWN_TEMPLATE = "tokenizer_default"
# Unlike our built-in chatml, Axolotl's writes no start token.
_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_FIELDS = {
    "field_messages": "messages",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_system": "system",
    "field_tools": "tools",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field": "text",
    "text_column": "text",
}
# The types that give the same tokens here, each with the columns that it reads whatever others the data has.
_SFT_TYPES: dict[str | None, dict[str, str]] = {
    None: {},
    "chat_template": {"messages": "messages"},
    "completion": {"text": "text"},
    "pretrain": {"text": "text"},
}
_DPO_TYPES: dict[str | None, dict[str, str]] = {
    "chat_template.default": {"messages": "messages", "chosen": "chosen", "rejected": "rejected"},
    "chat_template.argilla_chat": {"chosen": "chosen", "rejected": "rejected"},
}
# Each key of a dataset, with the values that mean what is done here anyway.
_USUAL: dict[str, list[object]] = {
    "train_on_eos": ["turn"],
    "train_on_eot": ["turn"],
    "message_field_role": ["role", "from"],
    "message_field_content": ["content", "value"],
    "message_property_mappings": [{"role": "role", "content": "content"}, {"role": "from", "content": "value"}],
    "message_field_training": ["train", "weight"],
    "drop_system_message": [False],
    "split_thinking": [False],
    "trust_remote_code": [False, True],
    "shards_idx": [0],
}


@dataclass
class _Source:
    """One entry of `datasets`. `template` is a name or Jinja text, if the entry is rendered with one."""

    key: str
    entries: list[dict[str, object]]
    type: str | None
    template: str | None


def convert_data(ledger: Ledger, base: BaseModel) -> None:
    out = ledger.result
    template = _template_of(ledger.take("chat_template"), ledger.take("chat_template_jinja")) or _OWN_TEMPLATE
    train_key, untyped = "datasets", None
    if ledger.left.get("pretraining_dataset"):
        train_key, untyped = "pretraining_dataset", "pretrain"
        out |= {"streaming": True, "sample_packing": True}
        ledger.ignore("datasets", because="Axolotl trains on pretraining_dataset alone")
        ledger.ignore("sample_packing", because="a stream of documents is always packed")
        ledger.lose(train_key, "a document beyond sequence_len is split here, and cut into overlapping windows there")
    sources: list[_Source] = []
    for theirs, ours, default_type in ((train_key, "dataset", untyped), ("test_datasets", "eval_dataset", None)):
        given = ledger.take(theirs, default=[])
        numbered = enumerate(given if isinstance(given, list) else [given])
        found = [_source(ledger, f"{theirs}[{index}]", entry, default_type, template) for index, entry in numbered]
        out[ours] = as_dataset([entry for source in found for entry in source.entries])
        sources += found
    held_out = ledger.held_out_share("val_set_size")
    out["eval_fraction"] = None if out["eval_dataset"] else held_out
    _chat_template(ledger, base, sources, template)
    _trained_tokens(ledger, sources)
    if ledger.take("group_by_length") and not ledger.left.get("sample_packing"):
        out["train_sampling_strategy"] = "group_by_length"
    ledger.require("shuffle_merged_datasets", True)
    ledger.require("pretrain_multipack_attn", True)


def _template_of(name: str | None, jinja: str | None) -> str | None:
    return jinja if jinja and name in (None, "jinja") else name


def _source(ledger: Ledger, key: str, given: Any, default_type: str | None, default_template: str) -> _Source:
    entry = {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else {"path": given}
    kind, method = entry.pop("type", default_type), ledger.left.get("rl")
    if isinstance(kind, dict):
        entry, kind = {name: x for name, x in kind.items() if x not in (None, "")} | entry, "user_defined"
    types = _SFT_TYPES if not method else _DPO_TYPES if method in ("dpo", "ipo", True) else {}
    if kind not in types:
        wording = kind or "a pair with no type"
        ledger.lose(f"{key}.type", f"the data's shape is detected and the chat template renders it, unlike {wording}")
    paths = ledger.sources(key, entry, entry.pop("split", None) or entry.pop("train_on_split", None))

    columns = types.get(kind, {}) | {ours: entry.pop(theirs) for theirs, ours in _FIELDS.items() if theirs in entry}
    if method and "messages" in columns:
        columns["prompt"] = columns.pop("messages")  # which may be text as well as turns
    options: dict[str, object] = {"columns": columns} if columns else {}
    shards = entry.pop("shards", None)
    if shards:
        options["repeat"] = 1 / shards
    template = _template_of(entry.pop("chat_template", None), entry.pop("chat_template_jinja", None))
    for name, value in entry.items():
        if _is_usual(name, value):
            ledger.note(f"{key}.{name}", "left out: the data is read so anyway")
        else:
            ledger.lose(f"{key}.{name}")
    is_rendered = str(kind).startswith("chat_template")
    entries = [{"path": path, **options} for path in paths]
    return _Source(key, entries, kind, (template or default_template) if is_rendered else None)


def _is_usual(name: str, value: Any) -> bool:
    if name == "roles":
        return isinstance(value, Mapping) and all(
            _role_here(spelling) == role for role, spellings in value.items() for spelling in spellings
        )
    if name == "roles_to_train":
        return set(map(_role_here, value)) == {"assistant"}
    return name == "ds_type" or value in _USUAL.get(name, ())


def _role_here(spelling: str) -> str | None:
    """The role that data preparation reads a turn with this name as."""
    try:
        (turn,) = read_messages([{"role": spelling, "content": "text"}], "messages")
    except ValueError:
        return None
    return str(turn["role"])


def _chat_template(ledger: Ledger, base: BaseModel, sources: list[_Source], default: str) -> None:
    rendered = [source for source in sources if source.template]
    template = str(rendered[0].template) if rendered else default
    for source in rendered:
        if source.template != template:
            ledger.lose(f"{source.key}.chat_template", "one template serves all sources")
    if template.startswith(f"{_OWN_TEMPLATE}_fallback_"):
        has_own = base.tokenizer is not None and base.tokenizer.chat_template
        template = _OWN_TEMPLATE if has_own else template.partition("_fallback_")[2]
    if template.lower() == "chatml":
        ledger.result["chat_template"] = _CHATML
    elif "{{" in template or "{%" in template:
        ledger.result["chat_template"] = template
    elif template != _OWN_TEMPLATE:
        ledger.lose("chat_template", f"the tokenizer's own is used. For Axolotl's {template}, name its Jinja file")
        return
    if rendered:
        _check_end_of_turn(ledger, base)


def _check_end_of_turn(ledger: Ledger, base: BaseModel) -> None:
    """The token that ends a turn is always trained here. Axolotl has to be told it, and for pairs appends the EOS."""
    named, tokenizer = ledger.take("eot_tokens", default=[]), base.tokenizer
    if tokenizer is None:
        ledger.lose("eot_tokens", base.unchecked("Axolotl trains the token that ends a turn"))
        return
    new_end = ledger.result.get("eos_token")
    tokenizer.add_special_tokens({"eos_token": new_end} if new_end else {})
    tokenizer.add_tokens(ledger.result.get("added_tokens") or [])
    template = Template(tokenizer, resolve_template(tokenizer, ledger.result.get("chat_template")))
    end_of_turn = template.last_ending or template.inner_ending or tokenizer.eos_token
    if end_of_turn not in (tokenizer.eos_token, *(() if ledger.left.get("rl") else named)):
        ledger.lose("eot_tokens", f"a turn is trained through {end_of_turn} here, which is not Axolotl's end token")
    elif named:
        ledger.note("eot_tokens", "left out: the token that ends a turn is trained anyway")


def _trained_tokens(ledger: Ledger, sources: list[_Source]) -> None:
    on_inputs = ledger.take("train_on_inputs") and not ledger.left.get("rl")
    prompted = [source for source in sources if source.type not in (None, "completion", "pretrain")]
    if on_inputs and prompted:
        ledger.result["train_on"] = "all"
        ledger.lose("train_on_inputs", "train_on: all trains the turns' headers too, which Axolotl leaves out")
    elif on_inputs:
        ledger.note("train_on_inputs", "left out: documents are trained whole, and tokens by their labels")
    strategy = ledger.left.get("excess_length_strategy")
    if strategy == "drop":
        ledger.ignore("excess_length_strategy", because="long samples are dropped and long documents split anyway")
    elif strategy and any(source.type == "completion" for source in sources):
        ledger.lose("excess_length_strategy", f"{strategy} applies to documents too, which Axolotl splits")
