"""The options that say which model to load, and how to adapt it."""

import os
import re
from dataclasses import dataclass

from trl.trainer.model_config import ModelConfig

from axo_core.extras import require_extra
from axo_core.loading.init_kwargs import check_init_kwargs
from axo_core.options import OptionValues, option

LORA_KEYS = (
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_target_parameters",
    "lora_modules_to_save",
    "use_rslora",
    "use_dora",
)
_FOUR_BIT_KEYS = ("bnb_4bit_quant_type", "use_bnb_nested_quant", "bnb_4bit_quant_storage")


@dataclass
class ModelOptions(ModelConfig):
    model_name_or_path: str | None = option(None, "The model to fine-tune: a folder or a Hub name.")
    dtype: str | None = option(
        "auto",
        "Type of the weights. auto: float32 for all that is trained; a frozen base on a GPU keeps its own type.",
        choices=["auto", "bfloat16", "float16", "float32"],
    )
    use_peft: bool = option(False, "Train a LoRA adapter, and leave the model's own weights as they are.")
    lora_target_modules: list[str] | None = option(
        None, "Modules that get LoRA, or one regex. Unset: all linear layers."
    )
    adapter_path: str | None = option(None, "A LoRA adapter to continue training, with its own LoRA settings.")
    eos_token: str | None = option(None, "The end token. It is added to the vocabulary if it is new.")
    pad_token: str | None = option(
        None, "The padding token, added if it is new. Unset: the model's, else the end token."
    )
    added_tokens: list[str] | None = option(
        None, "Tokens to add. Their embeddings are trained and saved, under LoRA too."
    )
    trust_remote_code: bool = option(False, "Run the Python code that the model's repository holds.")
    model_init_kwargs: dict[str, object] | None = option(
        None, "Changes to the model's config, such as {rope_parameters: {rope_type: yarn, factor: 4.0}}."
    )
    processor_kwargs: dict[str, object] | None = option(
        None, "Changes to the image processor, for the resolution, such as {size: {longest_edge: 1024}}."
    )
    ref_model_name_or_path: str | None = option(None, "The reference. Unset: the model as it starts, with no copy.")
    teacher_model_name_or_path: str | None = option(None, "The teacher for distillation, with the model's vocabulary.")
    sets_dropout = False  # whether `lora_dropout` is the user's choice
    adds_head = False  # whether the model gets a scalar head that its files lack

    def __post_init__(self) -> None:
        self.lora_target_modules = _split_names(self.lora_target_modules)
        self.lora_modules_to_save = _split_names(self.lora_modules_to_save)
        super().__post_init__()  # type: ignore[no-untyped-call]
        if self.model_name_or_path:
            self.model_name_or_path = os.path.expanduser(self.model_name_or_path)
        if self.adapter_path:
            self.adapter_path, self.use_peft = os.path.expanduser(self.adapter_path), True
        elif not self.model_name_or_path:
            raise ValueError("model_name_or_path is not set. Add it to the config, or pass --model_name_or_path NAME.")
        if self.lora_task_type not in ("CAUSAL_LM", "SEQ_CLS"):
            raise ValueError(
                f"lora_task_type is {self.lora_task_type}, but axo train takes only CAUSAL_LM and SEQ_CLS."
            )
        if self.lora_r < 1 or self.lora_alpha <= 0 or not 0 <= self.lora_dropout < 1:
            raise ValueError("lora_r and lora_alpha must be positive, and lora_dropout at least 0 and below 1.")
        if any(token == "" for token in (self.eos_token, self.pad_token, *(self.added_tokens or ()))):
            raise ValueError("eos_token, pad_token and added_tokens cannot hold empty text.")
        check_init_kwargs(self.model_init_kwargs or {})
        if self.quantised:
            key = "load_in_4bit" if self.load_in_4bit else "load_in_8bit"
            if not self.use_peft:
                raise ValueError(f"{key} needs use_peft: true, because quantised weights cannot be trained.")
            require_extra("bitsandbytes", "bitsandbytes", key)
        if self.use_peft:
            require_extra("peft", "peft", "LoRA")

    @property
    def quantised(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit

    def refuse_ineffective(self, given: OptionValues) -> None:
        """Refuse settings whose switch was forgotten. One that was turned off on purpose may leave them behind."""
        self.sets_dropout = "lora_dropout" in given
        for switch, keys in (("use_peft", LORA_KEYS), ("load_in_4bit", _FOUR_BIT_KEYS)):
            idle = [key for key in keys if given.get(key)]
            if idle and not getattr(self, switch) and switch not in given:
                raise ValueError(f"{', '.join(idle)} would have no effect. Set {switch}: true, or remove them.")


def _split_names(names: list[str] | None) -> list[str] | None:
    """`q_proj, v_proj` is two names, though YAML reads one."""
    if names and len(names) == 1 and re.fullmatch(r"[\w.]+([, ]+[\w.]+)+", names[0]):
        return re.split(r"[, ]+", names[0])
    return names
