"""The page of training arguments and config keys, from the dataclasses' help texts."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence

from axo_core.cli import help, lasting_defaults
from axo_core.cli.datasets import DataOptions
from axo_core.cli.job import CheckOptions
from axo_core.cli.settings import option_types
from axo_core.loading.options import ModelOptions
from axo_core.objectives import OBJECTIVES
from axo_core.trainer import arguments
from tools.reference.tables import table

TRAINING_SECTIONS = {
    "Packing": [arguments.PackingOptions],
    "Objectives": [arguments.ObjectiveOptions],
    "Rollouts and rewards": [arguments.RolloutOptions],
    "Speed and memory": [arguments.LossOptions, arguments.AcceleratorOptions, arguments.SequenceParallelOptions],
    "Optimization": [arguments.OptimizerOptions, arguments.SchedulerOptions, arguments.NonFiniteOptions],
    "Monitoring": [arguments.MonitoringOptions],
}
COMMAND_SECTIONS = {"Data": [DataOptions], "Model": [ModelOptions], "Checks": [CheckOptions]}
# The keys that `ModelOptions` inherits, whose own help texts are TRL's and change with it.
FROM_TRL = {
    "model_revision": "The branch, tag or commit of a model on the Hub.",
    "attn_implementation": "The attention that transformers loads the model with, such as sdpa or eager.",
    "lora_r": "LoRA's rank.",
    "lora_alpha": "LoRA's update is multiplied by this over the rank.",
    "lora_dropout": "Dropout on the input of each LoRA layer.",
    "lora_target_parameters": "Weights that get LoRA though they are not modules, such as fused experts.",
    "lora_modules_to_save": "Modules that are trained whole, and saved with the adapter.",
    "lora_task_type": "peft's task: CAUSAL_LM or SEQ_CLS.",
    "use_rslora": "Divide lora_alpha by the square root of the rank.",
    "use_dora": "Train DoRA, which learns each weight's magnitude apart from its direction.",
    "load_in_8bit": "Hold the frozen base in 8 bits. Needs use_peft and the bitsandbytes extra.",
    "load_in_4bit": "Hold the frozen base in 4 bits (QLoRA). Needs use_peft and the bitsandbytes extra.",
    "bnb_4bit_quant_type": "The format of 4-bit weights.",
    "use_bnb_nested_quant": "Quantise the scales of 4-bit weights too.",
    "bnb_4bit_quant_storage": "The dtype in which 4-bit weights are packed. Leave it unset under FSDP and ZeRO 3.",
}


def arguments_page() -> Iterator[str]:
    yield "# Arguments"
    yield (
        "`AxolotlTrainingArguments` has every field of transformers' `TrainingArguments`, and adds those below.\n"
        "Each is also a config key and a flag of `axo train`, which has [further keys](#keys-of-axo-train) for the\n"
        "data and the model. *Unset* means None. `axo train --help WORD` searches them all, and transformers' too."
    )
    for title, classes in TRAINING_SECTIONS.items():
        yield from (f"## {title}", option_table(classes))
    yield "## Keys of axo train"
    for title, classes in COMMAND_SECTIONS.items():
        yield from (f"### {title}", option_table(classes))
    yield "### Defaults that the command changes"
    changed = help.IN_THE_COMMAND.items()
    yield table(["key", "default", "meaning"], ([f"`{key}`", shown(value), text] for key, (text, value) in changed))
    yield "The default `learning_rate` depends on the objective:"
    yield table(["objective", "all weights", "LoRA"], ([f"`{name}`", *learning_rates(name)] for name in OBJECTIVES))


def option_table(classes: Sequence[type]) -> str:
    types, rows = option_types(classes), []
    for options in classes:
        for field in dataclasses.fields(options):
            is_inherited = field.name not in inspect.get_annotations(options) and options is ModelOptions
            text = FROM_TRL[field.name] if is_inherited else field.metadata["help"]
            rows.append([f"`{field.name}`", shown(field.default), f"{text} *({help.in_words(types[field.name])})*"])
    return table(["name", "default", "meaning"], rows)


def shown(default: object) -> str:
    if default is None:
        return "unset"
    return default if isinstance(default, str) and " " in default else f"`{default}`"


def learning_rates(objective: str) -> list[str]:
    settings = ({"objective": objective, "use_peft": lora} for lora in (False, True))
    rates = (lasting_defaults.for_new_run(given, object)["learning_rate"] for given in settings)
    return [f"{rate:.0e}".replace("e-0", "e-") for rate in rates]
