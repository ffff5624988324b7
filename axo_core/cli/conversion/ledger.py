"""A config in the course of conversion. Every key ends up converted, or listed with the reason why it is not."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from axo_core.cli.foreign_keys import ADVICE, RENAMED, is_harmless

# For any other key, false or 0 may be what turns a default off.
_OFF_BY_DEFAULT = """
    s2_attention sage_attention gptq relora quantize_moe_experts tokenizer_use_mistral_common
    process_reward_model use_comet use_ray use_otel_metrics
    save_first_step drop_system_message split_thinking dpo_use_weighting peft_use_qalora
    resize_token_embeddings_to_32x shrink_embeddings do_bench_eval do_causal_lm_eval
    use_weighting sync_ref_model generate_during_eval is_encoder_decoder ignore_bias_buffers
""".split()  # noqa: SIM905


class Ledger:
    """`notes` say what is left out or differs harmlessly; `losses`, what would change training or privacy."""

    def __init__(self, given: dict[str, Any], templates: Path | None = None) -> None:
        self.templates = templates  # the folder of the chat templates that the other tool knows by name
        self.left = {key: value for key, value in given.items() if value is not None}  # not yet dealt with
        self.unset = [key for key, value in given.items() if value is None]
        self.result: dict[str, Any] = {}
        self.notes: list[str] = []
        self.losses: list[str] = []

    def take(self, *keys: str, default: object = None) -> Any:
        """The value of the first of these keys that is set. All of them are then dealt with."""
        values = [self.left.pop(key) for key in keys if key in self.left]
        return values[0] if values else default

    def note(self, key: str, text: str) -> None:
        self.notes.append(f"{key}: {text}")

    def lose(self, key: str, text: str = "it has no equivalent") -> None:
        self.losses.append(f"{key}: {text}")

    def ignore(self, *keys: str, because: str) -> None:
        for key in keys:
            if self.take(key) is not None:
                self.note(key, f"left out: {because}")

    def require(self, key: str, *usual: object) -> None:
        """Only these values of `key` have an equivalent, which is to leave it out."""
        value = self.take(key)
        if value in usual:
            self.note(key, "left out: that is how training works here")
        elif value is not None:
            self.lose(key, f"only {' or '.join(map(str, usual))} has an equivalent")

    def finish(self, options: Collection[str], defaults: dict[str, object]) -> None:
        """Carry over what has the same meaning here, and write out the other tool's `defaults`."""
        # There, false is the default and true needs flash-attention. Here either would be a demand.
        self.ignore("padding_free", "dpo_padding_free", because="padding is left out wherever the model allows that")
        for key, value in self.left.items():
            if key in options or key in RENAMED:
                self._carry_over(key, RENAMED.get(key, key), value)
            elif is_harmless(key):
                reason = ADVICE.get(key, "it does not change training")
                self.note(key, f"left out: {reason.removeprefix('remove it: ')}")
            elif value in ([], {}, "") or (value is False and key in _OFF_BY_DEFAULT):
                self.note(key, "left out: it is off")
            else:
                self.lose(key, "it has no equivalent" + (f" ({ADVICE[key]})" if key in ADVICE else ""))
        self.result = {key: value for key, value in self.result.items() if value is not None}
        self.result |= {key: value for key, value in defaults.items() if key not in self.result and value is not None}
        if self.unset:
            self.note(", ".join(self.unset), "left out: empty")
        batch_size = self.result.get("per_device_train_batch_size", 8)
        if self.result.get("objective") == "kto" and batch_size == 1:
            self.result["per_device_train_batch_size"] = 2
            self.lose("per_device_train_batch_size", "TRL's KTO refuses a batch of 1, so it is 2")
        if "orpo_alpha" in self.result and batch_size != 1:  # TRL's NLL term is a mean over tokens, and ours over pairs
            self.lose(
                "per_device_train_batch_size",
                f"ORPO's NLL term weighs each pair alike here, and by its length in a batch of {batch_size} there. "
                "The two agree at a batch size of 1",
            )

    def _carry_over(self, key: str, option: str, value: object) -> None:
        if self.result.get(option) is None:
            self.result[option] = value
        elif self.result[option] != value:
            self.lose(key, f"other keys have already given {option} another value")

    def drop_idle(self, *prefixes: str, because: str) -> None:
        for key in [key for key in self.result if key.startswith(prefixes)]:
            del self.result[key]
            self.note(key, f"left out: {because}")

    def gradient_checkpointing(self, default: bool) -> None:
        chosen = self.take("activation_checkpointing", "gradient_checkpointing", default=default)
        self.result["activation_checkpointing"] = bool(chosen) or None
        self.ignore("gradient_checkpointing_kwargs", because="it does not change the result")
        if self.take("activation_offloading") or "offload" in str(chosen):  # ours offloads what checkpointing keeps
            self.result |= {"activation_checkpointing": True, "activation_offloading": True}

    def simpo(self, beta: object, tool: str) -> None:
        self.result |= {"objective": "simpo", "simpo_beta": beta}
        if self.take("cpo_alpha", default=1.0):
            self.lose("cpo_alpha", f"SimPO has no NLL term here, and {tool}'s default gives it one unless this is 0")

    def dpo(self, beta: object, loss_type: object) -> None:
        self.result |= {"objective": "dpo", "dpo_beta": beta, "dpo_loss_type": loss_type}
        self.result["dpo_nll_weight"] = self.take("rpo_alpha")

    def kto(self, beta: object, desirable: object, undesirable: object) -> None:
        self.result |= {"objective": "kto", "kto_beta": beta}
        self.result |= {"kto_desirable_weight": desirable, "kto_undesirable_weight": undesirable}
        self.require("train_sampling_strategy", "sequential")
        self.result["train_sampling_strategy"] = "sequential"  # of rows that trl_tokenization has shuffled once
        if self.left.get("gradient_accumulation_steps", 1) != 1:
            self.lose(
                "gradient_accumulation_steps",
                "KTO's baseline is a mean over the step here, and over each micro-batch there. The two agree at 1",
            )

    def loss_type(self, key: str, default: str | None) -> object:
        """TRL takes a list of losses, and a list of one is that loss."""
        losses = self.take(key, default=default)
        return losses[0] if isinstance(losses, list) and len(losses) == 1 else losses

    def held_out_share(self, key: str) -> float | None:
        """The `eval_fraction` that `key` means. From 1 up, both tools read it as a number of rows."""
        size: float = self.take(key, default=0)
        if size >= 1:
            self.lose(key, "a count of rows has no equivalent; set eval_fraction to their share")
        return size if 0 < size < 1 else None

    def lose_environment(self, key: str, variables: Collection[str]) -> None:
        """Variables say where a tracker sends a run, and who sees it there. Their values may be secrets."""
        self.lose(key, f"a config cannot set {', '.join(variables)}. Export them, and then set report_to yourself")

    def sources(self, key: str, entry: dict[str, Any], split: str | None) -> list[str]:
        """The names for a dataset's `path`, `name`, `data_files` and split. It takes those keys out of `entry`."""
        path, name, files = str(entry.pop("path", "")), entry.pop("name", None), entry.pop("data_files", None)
        is_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", path) and not re.search(r"\.(jsonl?|csv|tsv|parquet|txt|gz)$", path)
        if is_hub and not os.path.exists(path) and not os.path.isdir(path.partition("/")[0]):
            if files:
                self.lose(f"{key}.data_files", "a Hub dataset is read whole; download those files and name them")
            return [path + (f":{name}" if name else "") + (f"@{split}" if split not in (None, "train") else "")]
        if name:
            self.note(f"{key}.name", "left out: files have no configs")
        if os.path.isdir(path) and not files:
            has_splits = split not in (None, "train") or any(Path(path).rglob("*train*"))
            return [f"{path}@{split or 'train'}" if has_splits else path]
        if isinstance(files, dict):
            if (split or "train") not in files:
                self.lose(f"{key}.split", f"data_files names no files for {split or 'train'}")
            files = files.get(split or "train")
        elif split not in (None, "train"):
            self.lose(f"{key}.split", f"{split} has no equivalent for a file; use max_rows or a fractional repeat")
        files = [files] if isinstance(files, str) else files or []
        folder = path if os.path.isdir(path) else ""
        return [each if os.path.exists(each) else os.path.join(folder, each) for each in files] or [path]


def as_dataset(sources: Sequence[Mapping[str, object]]) -> object:
    """A source with nothing but a path is written as that path."""
    plain = [each if len(each) > 1 else each["path"] for each in sources]
    return plain[0] if len(plain) == 1 and isinstance(plain[0], str) else plain or None
