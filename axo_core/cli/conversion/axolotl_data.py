"""What the datasets of an Axolotl config mean here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from axo_core.cli.conversion.axolotl_templates import OWN_TEMPLATE, convert_template, template_of
from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger, as_dataset
from axo_core.data.axolotl_types import rewriter
from axo_core.data.chat.messages import read_messages

_DETECTED = "the data's shape is detected and the chat template renders it, unlike"
# The trainer of TRL's that Axolotl hands each method's records to.
_TRAINERS = {"sft": "sft", "dpo": "dpo", "ipo": "dpo", "simpo": "cpo", "kto": "kto", "reward": "reward", "grpo": "grpo"}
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
    "field_thinking": ["reasoning_content"],
    "template_thinking_key": ["reasoning_content"],
}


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
        found = [_source(ledger, f"{theirs}[{at}]", entry, default_type, template, method) for at, entry in numbered]
        out[ours] = as_dataset([entry for source in found for entry in source.entries])
        sources += found
    held_out = ledger.held_out_share("val_set_size")
    out["eval_fraction"] = None if out["eval_dataset"] else held_out
    _tokenization(ledger, sources)
    rendered = {source.key: source.template for source in sources if source.template}
    convert_template(ledger, base, rendered, template, method, has_images)
    if rendered and method == "sft":
        out.setdefault("train_on", "assistant")  # one sample a conversation, even if its reasoning is then lost
    _trained_tokens(ledger, sources, method)
    if ledger.take("group_by_length") and not ledger.left.get("sample_packing"):
        out["train_sampling_strategy"] = "group_by_length"
    ledger.require("shuffle_merged_datasets", True)
    ledger.require("pretrain_multipack_attn", True)


def _source(
    ledger: Ledger, key: str, given: Any, default_type: str | None, default_template: str, method: str
) -> _Source:
    entry = {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else {"path": given}
    kind = entry.pop("type", default_type)
    kind = {name: x for name, x in kind.items() if x is not None} if isinstance(kind, dict) else kind
    types = {"sft": _SFT_TYPES, "dpo": _DPO_TYPES, "ipo": _DPO_TYPES}.get(method, {})
    has_own_rules = not isinstance(kind, dict) and kind in types
    tokenization = None if has_own_rules else _as_axolotl_tokenises(ledger, key, kind, method)
    if isinstance(kind, dict):
        fields = {name: x for name, x in kind.items() if name in _FIELDS and x}
        entry, kind = fields | entry, "user_defined"
    paths = ledger.sources(key, entry, entry.pop("split", None) or entry.pop("train_on_split", None))

    columns = types.get(kind, {}) | {ours: entry.pop(theirs) for theirs, ours in _FIELDS.items() if theirs in entry}
    if method != "sft" and "messages" in columns:
        columns["prompt"] = columns.pop("messages")  # which may be text as well as turns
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


def _as_axolotl_tokenises(ledger: Ledger, key: str, kind: object, method: str) -> dict[str, object] | None:
    """Under a method other than SFT, data with no type goes to TRL as it is."""
    trainer = _TRAINERS.get(method)
    if trainer == "dpo" and kind is None:
        kind = "passthrough"
    if trainer and kind is None:
        return {"trainer": trainer}
    try:
        rewriter(kind, trainer or method)
    except ValueError as error:
        ledger.lose(
            f"{key}.type", str(error) if isinstance(kind, dict) else f"{_DETECTED} {kind or 'a pair with no type'}"
        )
        return None
    return {"trainer": trainer, "axolotl_type": kind}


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


def _tokenization(ledger: Ledger, sources: list[_Source]) -> None:
    """One way to tokenise serves all sources."""
    ways = [source.tokenization for source in sources]
    if all(way == ways[0] for way in ways):
        ledger.result["trl_tokenization"] = next(iter(ways), None)
        return
    ledger.result["trl_tokenization"] = None
    for source in sources:
        if source.tokenization is not None:
            ledger.lose(f"{source.key}.type", f"beside other types, {_DETECTED} this one")


def _trained_tokens(ledger: Ledger, sources: list[_Source], method: str) -> None:
    on_inputs = ledger.take("train_on_inputs") and method == "sft"
    prompted = [source for source in sources if source.type not in (None, "completion", "pretrain")]
    if on_inputs and ledger.result["trl_tokenization"]:
        ledger.result["trl_tokenization"]["completion_only_loss"] = False
    elif on_inputs and prompted:
        ledger.result["train_on"] = "all"
        ledger.lose("train_on_inputs", "train_on: all trains the turns' headers too, which Axolotl leaves out")
    elif on_inputs:
        ledger.note("train_on_inputs", "left out: documents are trained whole, and tokens by their labels")
    strategy = ledger.left.get("excess_length_strategy")
    if strategy == "drop":
        ledger.ignore("excess_length_strategy", because="long samples are dropped and long documents split anyway")
    elif strategy and any(source.type == "completion" for source in sources):
        ledger.lose("excess_length_strategy", f"{strategy} applies to documents too, which Axolotl splits")
