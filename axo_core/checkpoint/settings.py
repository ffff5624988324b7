"""What a checkpoint records of its run's settings, so that a change on a resume takes effect or is refused."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from accelerate import PartialState
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerState, TrainingArguments

from axo_core.checkpoint.adapters import adapter_configs, base_digests, check_base, saved_configs, under_own_names
from axo_core.checkpoint.hyperparameters import apply_changes, group_settings
from axo_core.checkpoint.manifest import has_optimizer
from axo_core.checkpoint.records import Record, read_record, write_record
from axo_core.checkpoint.tensors import trained_parameters
from axo_core.checkpoint.trainer_state import is_better_when_lower, rank_again
from axo_core.checkpoint.weights import mismatch

logger = logging.getLogger(__name__)

_RECORD = "settings.json"
# An adapter's weights mean something else if one of these changes. They have peft's names.
_SCALE = (
    "r",
    "peft_type",
    "lora_alpha",
    "alpha",
    "scaling",
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "alora_invocation_tokens",
)
_TARGETS = ("target_modules", "target_parameters", "modules_to_save")


@dataclass
class RunSettings:
    """A run as it was set up, before any checkpoint was loaded. See docs/reference/checkpoint-format.md."""

    trained: list[str] = field(default_factory=list)
    adapters: dict[str, Record] = field(default_factory=dict)
    fixed: Record = field(default_factory=dict)
    groups: list[Record] = field(default_factory=list)
    base: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Of a checkpoint without the record, only the adapters' settings are known."""
        if not (folder / _RECORD).exists():
            return cls(adapters=saved_configs(folder))
        record = read_record(folder / _RECORD, trained=list, adapters=dict, fixed=dict, groups=list)
        return cls(record["trained"], record["adapters"], record["fixed"], record["groups"], record.get("base", {}))


class SettingsKeeper:
    """The `Stateful` that records a run's settings, and on a resume compares them with the saved run's."""

    _saved = RunSettings()
    _now: RunSettings | None = None
    _optimizer: Optimizer  # with `_scheduler`, what `_now` describes
    _scheduler: object
    _trainer_made_optimizer = False

    def read(self, folder: Path) -> None:
        """Take the checkpoint that is about to be resumed as the saved run."""
        self._saved = RunSettings.load(folder)

    def check_model(self, model: nn.Module, folder: Path, has_weights: bool) -> None:
        """Refuse a model in which the checkpoint's weights or its optimizer's state would not fit."""
        trained = list(trained_parameters(model))
        saved_adapters = under_own_names(model, self._saved.adapters)
        saved_trained = self._saved.trained
        for old, new in zip(self._saved.adapters, saved_adapters, strict=True):
            saved_trained = [f"{name}.".replace(f".{old}.", f".{new}.").removesuffix(".") for name in saved_trained]
        # The same modules can be named in several ways, so their names are compared only to explain a difference.
        keys = _SCALE if saved_trained == trained else _SCALE + _TARGETS
        for name, settings in _adapter_settings(model).items():
            _check_adapter(settings, saved_adapters.get(name, {}), keys, folder)
        missing, left_over = set(trained) - set(saved_trained), set(saved_trained) - set(trained)
        if saved_trained and (missing or left_over) and has_optimizer(folder):
            raise mismatch(folder, sorted(missing), sorted(left_over))
        if has_weights:
            check_base(model, self._saved.base, folder)

    def is_stale(self, optimizer: object) -> bool:
        """Whether an earlier `train()` made this optimizer, from the arguments as they were then."""
        return self._trainer_made_optimizer and innermost(optimizer) is innermost(self._optimizer)

    def mend_ranking(self, state: TrainerState, args: TrainingArguments, run_dir: Path) -> None:
        """Rank the checkpoints if the saved run had not, or had done so the wrong way round, as 0.2 could."""
        saved, metric = self._saved.fixed, args.metric_for_best_model
        was_unranked = state.best_metric is None
        is_lowest_now = is_better_when_lower(metric) and not args.greater_is_better
        was_reversed = is_lowest_now and saved.get("greater_is_better", True)
        if was_unranked:
            saved.pop("metric_for_best_model", None)
        if metric is not None and (was_unranked or was_reversed):
            saved.pop("greater_is_better", None)
            rank_again(state, metric, bool(args.greater_is_better), run_dir)

    def describe(
        self, model: nn.Module, args: TrainingArguments, optimizer: Optimizer, scheduler: object, trainer_made: bool
    ) -> None:
        """Note the settings of this run, before a checkpoint is loaded into its optimizer."""
        if self._now is not None and innermost(optimizer) is innermost(self._optimizer):
            groups = self._now.groups  # as they were before its first step
        else:
            groups = group_settings(model, optimizer)
            self._trainer_made_optimizer = trainer_made
        self._optimizer, self._scheduler = optimizer, innermost(scheduler, "scheduler")
        self._now = RunSettings(
            trained=list(trained_parameters(model)),
            adapters=_adapter_settings(model),
            fixed=_fixed_settings(args, optimizer, scheduler),
            groups=groups,
            base=base_digests(model),
        )

    def check_optimizer(self, folder: Path) -> None:
        """Refuse the described optimizer and schedule, if the checkpoint's state does not belong to them."""
        now, saved = self._now or RunSettings(), self._saved
        for key, value in now.fixed.items():
            if saved.fixed.get(key, value) != value:
                raise _cannot_change(key, value, saved.fixed[key], folder)
        if saved.groups and [group["params"] for group in now.groups] != [group["params"] for group in saved.groups]:
            raise ValueError(
                f"The optimizer's parameter groups are not those of {folder}. A resume can change the rates in "
                "lr_groups, embedding_lr and loraplus_lr_ratio, but not which parameters they cover."
            )

    def save(self, folder: Path) -> None:
        if self._now is not None:
            write_record(folder / _RECORD, asdict(self._now))

    def restore(self, folder: Path) -> None:
        """The optimizer has come back with the saved run's hyperparameters. Put in those that have changed."""
        if self._now is not None and has_optimizer(folder):
            changes = apply_changes(self._now.groups, self._saved.groups, self._optimizer, self._scheduler, folder)
            if changes and PartialState().is_main_process:
                logger.warning("Resuming %s with other settings: %s.", folder.name, "; ".join(changes))


def innermost(wrapped: object, attribute: str = "optimizer") -> Any:
    """The optimizer or scheduler inside accelerate's and DeepSpeed's wrappers."""
    inner = getattr(wrapped, "__dict__", {}).get(attribute)
    return wrapped if inner is None else innermost(inner, attribute)


def _adapter_settings(model: nn.Module) -> dict[str, Record]:
    return {
        name: _as_json({key: getattr(config, key) for key in _SCALE + _TARGETS if key in vars(config)})
        for name, config in adapter_configs(model).items()
    }


def _check_adapter(now: Record, saved: Record, keys: tuple[str, ...], folder: Path) -> None:
    for key in (key for key in keys if key in now and key in saved):
        ours, theirs = now[key], saved[key]
        if key in _TARGETS:
            ours, theirs = (sorted(names) if isinstance(names, list) else names for names in (ours, theirs))
        if ours != theirs and (ours or theirs):
            option = f"lora_{key}" if key in ("r", *_TARGETS) else key
            raise _cannot_change(option, ours, theirs, folder)


def _fixed_settings(args: TrainingArguments, optimizer: object, scheduler: object) -> Record:
    """The settings whose saved state would silently replace a new value, or means nothing under one."""
    fixed: Record = {
        "optim": getattr(args.optim, "value", args.optim),
        "optim_args": args.optim_args,
        "the optimizer": type(innermost(optimizer)).__name__,
        "the scheduler (lr_scheduler_type)": type(innermost(scheduler, "scheduler")).__name__,
        "lr_scheduler_kwargs": None if isinstance(scheduler, LambdaLR) else args.lr_scheduler_kwargs or None,
    }
    if args.metric_for_best_model is not None:
        fixed["metric_for_best_model"] = args.metric_for_best_model.removeprefix("eval_")
        fixed["greater_is_better"] = args.greater_is_better
    return _as_json(fixed)


def _as_json(settings: Record) -> Record:
    """As they would be read back from the record, so that they can be compared with saved ones."""
    text = json.dumps(settings, default=lambda value: sorted(value) if isinstance(value, set) else type(value).__name__)
    return dict(json.loads(text))


def _cannot_change(key: str, ours: object, theirs: object, folder: Path) -> ValueError:
    return ValueError(
        f"{key} is {ours}, but {folder} was trained with {theirs}. Resume with that value, or start a new run in "
        "another output_dir."
    )
