"""Programs are written against these names and parameters. A change here may only add to them."""

import ast
import inspect
from dataclasses import fields, is_dataclass
from enum import EnumType

import axo_core
import axo_kernels
from tests.paths import ROOT

METHODS = {
    "MultipackBatchSampler": "set_epoch generate_batches efficiency state_dict load_state_dict",
    "AxolotlTrainer": """
        _create_multipack_sampler _get_train_sampler _get_eval_sampler _get_bench_sampler _create_dataloader_params
        _prepare_dataloader get_train_dataloader get_eval_dataloader get_bench_dataloader compute_loss count_items
        token_logprobs token_scores sample_sums store_metrics log register_generator additional_accelerator_args
        check_exactness _get_dataloader orpo_compute_loss
        orpo_concatenate_inputs orpo_compute_custom_loss orpo_compute_logps
    """,
}
FIELDS = {*dir(axo_core.Responses), *(each.name for each in fields(axo_core.Responses))}


def described(name, thing):
    if name.endswith("Mixin") or name in ("Batch", "Objective"):
        return [name]
    if isinstance(thing, EnumType):
        return [f"{name}.{member.name}" for member in thing]
    if name == "Responses":  # read, and never made, by a user
        return [f"{name}.{each}" for each in ("logp", "ref_logp", "num_tokens", "score", "mask") if each in FIELDS]
    if name == "Scores":
        return [f"{name}.{each}" for each in ("targets", "values", "correct", "auxiliary") if each in thing._fields]
    if name == "Tokens":
        known = {*dir(thing), *(each.name for each in fields(thing))}
        return [f"{name}.{each}" for each in sorted(known) if not each.startswith("_")]
    if name == "Completion":
        return [f"{name}.{each.name}" for each in fields(thing)]
    if is_dataclass(thing) and name != "Packing":
        own = fields(thing)
        if name == "AxolotlTrainingArguments":
            own = [option for base in thing.__bases__[:-1] for option in fields(base)]
        return [f"{name}.{option.name} = {option.default!r}" for option in own]
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return [f"{name}{inspect.Signature(parameters)}"]


def surface():
    lines = []
    for package in (axo_core, axo_kernels):
        for name in package.__all__:
            thing = getattr(package, name)
            lines += described(name, thing)
            for method in METHODS.get(name, "").split():
                lines += described(f"{name}.{method}", getattr(thing, method))
    return lines


def test_names_and_signatures():
    assert surface() == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_a_type_checker_sees_the_names_that_are_imported_on_first_use():
    (block,) = (node for node in ast.parse(inspect.getsource(axo_core)).body if isinstance(node, ast.If))
    seen = {each.name: node.module.removeprefix("axo_core.") for node in block.body for each in node.names}
    assert seen == axo_core._HOMES
