"""Keeps secrets out of files, logs and messages. It loads neither torch nor another part of the package."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Self, TypeVar

HIDDEN = "<hidden>"
_SECRET_WORDS = (
    r"(?:api|access|auth)[-_]tokens?|secrets?|passwords?|passwd|pwd|passphrase|credentials?|auth|authorization|cookies?|signature|sig|webhook"
    r"|dsn|apikey|(?:api|access|private|account|license|subscription|wandb)[-_]keys?"
)
_SECRET_NAME = re.compile(rf"(?:^|[^a-z0-9])(?:{_SECRET_WORDS})(?:$|[^a-z0-9])|(?:^|[^a-z0-9])(?:key|token)$")
# In this field a token is often a piece of text, and a key a column's name.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:(?:bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|image|video|per)_token"
    r"|(?:text|prompt|response|messages|label|column|field|sort|metric)_key)$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # user:password in a URL
    r"|\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|xox[a-z]-[\w-]{10,}|AKIA[A-Z0-9]{16})"
    r"|(?<=Bearer )[\w.~+/=-]+"
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,64})(["']?\s{0,3}[=:]\s{0,3}["']?)""")
_ASSIGNED = re.compile(r"""(?:Bearer |Basic )?[^\s,;&"']+""")
_SHORTEST_SECRET = 6  # hiding a shorter value wherever it occurs would garble ordinary text
# Only these names are certain enough to take a value out of a user's arguments.
_CREDENTIAL = re.compile(rf"(?:^|_)(?:{_SECRET_WORDS}|(?:hub|hf)_token)$|^token$")
T = TypeVar("T")


def is_secret(name: str) -> bool:
    """Whether a setting of this name may hold a secret."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY.search(name)


def is_credential(name: object) -> bool:
    """Whether a setting of this name surely holds one."""
    return bool(_CREDENTIAL.search(str(name).lower().replace("-", "_")))


def environment_secrets() -> set[str]:
    """The values of variables such as HF_TOKEN."""
    endings = ("_TOKEN", "_SECRET", "_PASSWORD", "_API_KEY", "_ACCESS_KEY")
    return {value for name, value in os.environ.items() if name.upper().endswith(endings)}


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """`text` without the `known` secrets, and without anything that has the form of a token or a URL's password."""
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _SECRET_TEXT.sub(HIDDEN, text)


def without_assigned_secrets(text: str) -> str:
    """`text` without the values of `name=value` and `name: value`, where the name may be a secret's."""
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        value = _ASSIGNED.match(text, found.end())
        if value and is_secret(found[1]):
            text = text[: value.start()] + HIDDEN + text[value.end() :]
    return text


def hide_credentials(settings: Mapping[str, object]) -> dict[str, Any]:
    """A copy of nested settings, with a placeholder for each credential."""
    return {name: _hidden(name, value) for name, value in settings.items()}


def _hidden(name: object, value: object) -> object:
    if isinstance(value, dict):
        return hide_credentials(value)
    if isinstance(value, list):
        return [_hidden(name, item) for item in value]
    if not isinstance(value, str):
        return value
    return f"<{str(name).upper()}>" if is_credential(name) else value


def pickled_without_secrets(args: T) -> T:
    """`args`, or if they hold a credential a copy that works as they do, but whose pickle has None in its place."""
    # `deepspeed` may be a file's name, or come from accelerate's own config.
    trainer_config = getattr(getattr(args, "hf_deepspeed_config", None), "config", None)
    plugin_config = getattr(getattr(args, "deepspeed_plugin", None), "deepspeed_config", None)
    secrets = list(_credentials([vars(args), trainer_config, plugin_config]))
    if not secrets:
        return args
    # `deepcopy` takes these for copies that it has made already, so every further reference to a secret gets one too.
    stand_ins = {id(secret): _Unsaved(secret) for secret in secrets if len(secret) >= _SHORTEST_SECRET}
    copy = deepcopy(args, stand_ins)
    _mark_credentials(vars(copy))
    return copy


class _Unsaved(str):
    """Text that is pickled as None."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _credentials(value: object, name: object = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _credentials(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _credentials(item, name)
    elif isinstance(value, str) and value and is_credential(name):
        yield value


def _mark_credentials(settings: dict[str, object]) -> None:
    """By name, since a short value may be the very object that an innocent setting holds."""
    for name, value in settings.items():
        if isinstance(value, dict):
            _mark_credentials(value)
        elif isinstance(value, str) and is_credential(name):
            settings[name] = _Unsaved(value)
