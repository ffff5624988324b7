"""What the datasets of an Axolotl config mean here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from axo_core.cli.conversion.axolotl_templates import OWN_TEMPLATE, convert_template, template_of
from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger, as_dataset
from axo_core.data.axolotl_chats import ROLES
from axo_core.data.axolotl_types import CHAT_OPTIONS, NAMED_COLUMNS, rewriter

_DETECTED = "the data's shape is detected and the chat template renders it, unlike"
# The trainer of TRL's that Axolotl hands each method's records to.
_TRAINERS = {"sft": "sft", "dpo": "dpo", "ipo": "dpo", "simpo": "cpo", "kto": "kto", "reward": "reward", "grpo": "grpo"}
_OF_PREFERENCES = ("dpo", "cpo", "kto")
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
# Each key of a dataset, with the values that mean what is done here anyway.
_USUAL: dict[str, list[object]] = {
    "train_on_eos": ["turn"],
    "train_on_eot": ["turn"],
    "message_field_role": ["role", "from"],
    "message_field_content": ["content", "value"],
    "message_property_mappings": [{"role": "role", "content": "content"}, {"role": "from", "content": "value"}],
    "drop_system_message": [False],
    "split_thinking": [False],
    "trust_remote_code": [False, True],
    "shards_idx": [0],
    "field_thinking": ["reasoning_content"],
    "template_thinking_key": ["reasoning_content"],
}

_ROWS_OF_A_DOCUMENT = 64  # Axolotl leaves out the rest


@dataclass
class _Source:
    """One entry of `datasets`. `template` is a name or Jinja text, if the entry is rendered with one."""

    key: str
    entries: list[dict[str, object]]
    type: str | None
    template: str | None
    tokenization: dict[str, object] | None  # for `trl_tokenization`, if our own rules would give other tokens


def convert_data(ledger: Ledger, base: BaseModel, method: str, has_images: bool) -> None:
    out = ledger.result
    template = template_of(ledger.take("chat_template"), ledger.take("chat_template_jinja")) or OWN_TEMPLATE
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
        context = (default_type, template, method, has_images)
        found = [_source(ledger, f"{theirs}[{at}]", entry, *context) for at, entry in numbered]
        out[ours] = as_dataset([entry for source in found for entry in source.entries])
        sources += found
    held_out = ledger.held_out_share("val_set_size")
    out["eval_fraction"] = None if out["eval_dataset"] else held_out
    _tokenization(ledger, sources)
    rendered = {source.key: source.template for source in sources if source.template}
    convert_template(ledger, base, rendered, template, method, has_images)
    if rendered and method == "sft" and not out["trl_tokenization"]:
        out.setdefault("train_on", "assistant")  # one sample a conversation, even if its reasoning is then lost
    _trained_tokens(ledger, sources, method)
    _long_samples(ledger)
    if ledger.take("group_by_length") and not ledger.left.get("sample_packing"):
        out["train_sampling_strategy"] = "group_by_length"
    ledger.require("shuffle_merged_datasets", True)
    ledger.require("pretrain_multipack_attn", True)


def _source(
    ledger: Ledger, key: str, given: Any, default_type: str | None, default_template: str, method: str, has_images: bool
) -> _Source:
    entry = {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else {"path": given}
    kind = entry.pop("type", default_type)
    kind = {name: x for name, x in kind.items() if x is not None} if isinstance(kind, dict) else kind
    has_own_rules = method == "sft" and (kind in (None, "pretrain") or (has_images and kind == "chat_template"))
    tokenization = None if has_own_rules else _as_axolotl_tokenises(ledger, key, kind, method, entry)
    if isinstance(kind, dict):
        fields = {name: x for name, x in kind.items() if name in _FIELDS and x}
        entry, kind = fields | entry, "user_defined"
    paths = ledger.sources(key, entry, entry.pop("split", None) or entry.pop("train_on_split", None))
    if kind == "completion" and any(path.endswith(".txt") for path in paths):
        ledger.lose(f"{key}.path", "a text file is one document here, and Axolotl makes a sample of each line")

    columns = _columns(ledger, key, entry, kind, method)
    options: dict[str, object] = {"columns": columns} if columns else {}
    shards = entry.pop("shards", None)
    if shards:
        options["repeat"] = 1 / shards
    template = template_of(entry.pop("chat_template", None), entry.pop("chat_template_jinja", None))
    for name, value in entry.items():
        if _is_usual(name, value):
            ledger.note(f"{key}.{name}", "left out: the data is read so anyway")
        else:
            ledger.lose(f"{key}.{name}")
    is_rendered = "chat_template" in str(kind) or (kind is None and method != "sft")
    entries = [{"path": path, **options} for path in paths]
    return _Source(key, entries, kind, (template or default_template) if is_rendered else None, tokenization)


def _columns(ledger: Ledger, key: str, entry: dict[str, Any], kind: str | None, method: str) -> dict[str, str]:
    """It takes their keys out of `entry`."""
    usual, columns = NAMED_COLUMNS.get("completion" if kind == "pretrain" else str(kind), {}), {}
    for theirs in [name for name in _FIELDS if name in entry]:
        ours = "prompt" if theirs == "field_messages" and method != "sft" else _FIELDS[theirs]
        column = entry.pop(theirs)
        if usual and (ours not in usual or theirs == "field_prompt"):
            ledger.note(f"{key}.{theirs}", "left out: Axolotl does not read it for this type")
        else:
            columns[ours] = column
    return usual | columns


def _as_axolotl_tokenises(
    ledger: Ledger, key: str, kind: object, method: str, entry: dict[str, Any]
) -> dict[str, object] | None:
    """Under a method other than SFT, data with no type goes to TRL as it is. A type's options leave `entry`."""
    trainer, options = _TRAINERS.get(method), {}
    if trainer in _OF_PREFERENCES and kind is None:
        kind = "passthrough"
    if trainer and kind is None:
        return {"trainer": trainer}
    if str(kind).startswith("chat_template") and kind in NAMED_COLUMNS:
        for field in ("role", "content"):
            if not _is_usual(f"message_field_{field}", entry.get(f"message_field_{field}", field)):
                mappings = entry.get("message_property_mappings", {})
                entry["message_property_mappings"] = mappings | {field: entry.pop(f"message_field_{field}")}
        if entry.get("field_thinking") == entry.get("template_thinking_key"):
            entry.pop("field_thinking", None)  # the template finds it under that name
        unusual = [name for name in CHAT_OPTIONS if name in entry and not _is_usual(name, entry[name])]
        if "train_on_eos" in unusual and entry.get("train_on_eot") == "turn":  # unset, it would follow that
            unusual.append("train_on_eot")
        options = {name: entry.pop(name) for name in unusual if name not in ("train_on_inputs", "eot_tokens")}
    try:
        rewriter(kind, trainer or method, options, {})
    except ValueError as error:
        is_its_own = isinstance(kind, dict) or options
        ledger.lose(f"{key}.type", str(error) if is_its_own else f"{_DETECTED} {kind or 'a pair with no type'}")
        return None
    return {"trainer": trainer, "axolotl_type": kind} | ({"axolotl_options": options} if options else {})


def _is_usual(name: str, value: Any) -> bool:
    if name == "roles":
        return isinstance(value, Mapping) and all(
            ROLES.get(spelling, spelling) == role for role, spellings in value.items() for spelling in spellings
        )
    if name == "roles_to_train":
        return list(value) == ["assistant"]
    return name == "ds_type" or value in _USUAL.get(name, ())


def _tokenization(ledger: Ledger, sources: list[_Source]) -> None:
    """One way to tokenise serves all sources."""
    ways = [source.tokenization for source in sources]
    are_alike = all(way == ways[0] for way in ways)
    ledger.result["trl_tokenization"] = next(iter(ways), None) if are_alike else None
    if not are_alike:
        ledger.lose("datasets", "their types or options differ, so each one's shape is detected, and our rules apply")


def _add_option(tokenization: dict[str, Any], name: str, value: object) -> None:
    tokenization.setdefault("axolotl_options", {})[name] = value


def _trained_tokens(ledger: Ledger, sources: list[_Source], method: str) -> None:
    tokenization = ledger.result["trl_tokenization"] or {}
    on_inputs = ledger.take("train_on_inputs") and method == "sft"
    if tokenization.get("axolotl_type") == "chat_template":
        for name, value in (("train_on_inputs", on_inputs), ("eot_tokens", ledger.take("eot_tokens"))):
            if value:
                _add_option(tokenization, name, value)
        return
    ledger.ignore("eot_tokens", because="Axolotl reads it only for SFT on text, with the type chat_template")
    if tokenization and method != "grpo":
        ledger.ignore("chat_template_kwargs", because="Axolotl does not read it for this type")
    if on_inputs and all(source.type in (None, "completion", "pretrain") for source in sources):
        ledger.note("train_on_inputs", "left out: documents are trained whole, and tokens by their labels")
    elif on_inputs and tokenization:
        tokenization["completion_only_loss"] = False
    elif on_inputs:
        ledger.result["train_on"] = "all"
        ledger.lose("train_on_inputs", "train_on: all trains the turns' headers too, which Axolotl leaves out")


def _long_samples(ledger: Ledger) -> None:
    tokenization = ledger.result["trl_tokenization"] or {}
    kind, limit = tokenization.get("axolotl_type"), ledger.left.get("sequence_len", 512)
    drops = ledger.left.get("excess_length_strategy", "drop") == "drop"
    if kind == "completion":
        longest = _ROWS_OF_A_DOCUMENT * limit
        _add_option(tokenization, "max_document_tokens", longest)
        ledger.note("datasets", f"as in Axolotl, no more than {longest:,} tokens of a document are trained")
    if kind in ("completion", "bradley_terry.chat_template"):
        ledger.ignore("excess_length_strategy", because="the dataset's type decides what becomes of a long sample")
        ledger.result["excess_length_strategy"] = "split" if kind == "completion" else "truncate"
    elif tokenization.get("trainer") in _OF_PREFERENCES:  # Axolotl drops by the text's length, and TRL then cuts
        if ledger.take("skip_prepare_dataset"):
            ledger.left["excess_length_strategy"] = "truncate"
        elif drops:
            ledger.left["excess_length_strategy"] = "truncate"
            _add_option(tokenization, "max_text_tokens", limit)
    elif drops:
        ledger.ignore("excess_length_strategy", because="long samples are dropped anyway")
