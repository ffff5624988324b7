"""What the tests on a GPU and on the emulated device train, and how they split a model."""

from accelerate import dispatch_model

from tests import reference
from tests.objectives import formulas
from tests.tiny import pair_rows, token_rows

ROWS, PAIRS = token_rows([14, 3, 9, 20]), pair_rows([(9, 7, 3), (3, 10, 11)])
TREES = [{name: ROWS[3][name][:cut] + row[name] for name in row} for cut, row in zip((6, 12, 12), ROWS, strict=False)]
# name: its rows, its arguments, the keyword of its second model, and its loss from the model, that one and the rows
TASKS = {
    "sft": (ROWS, {}, None, lambda model, _, rows: reference.token_loss(model, rows)),
    "trees": (TREES, {"tree_packing": True}, None, lambda model, _, rows: reference.token_loss(model, rows)),
    "orpo": (PAIRS, {"orpo_alpha": 0.5}, None, lambda model, _, rows: reference.orpo_terms(model, rows, 0.5)["loss"]),
    "dpo": (PAIRS, {"objective": "dpo"}, "ref_model", formulas.dpo),
    "distill": (ROWS, {"objective": "distill"}, "teacher_model", formulas.distill),
}


def split_between(model, first, second):
    """As `device_map="auto"` lays a model out on two devices. The head never lies with the norm before it."""
    is_tied = model.config.tie_word_embeddings
    places = {f"model.{name}": first for name, _ in model.model.named_children() if name != "layers"}
    places |= {"model.layers.0": first, "model.layers.1": second, "lm_head": first if is_tied else second}
    places |= {name: second for name in places if name.endswith("norm") and is_tied}
    skipped = model._skip_keys_device_placement
    return dispatch_model(model, places, main_device=first, skip_keys=skipped, force_hooks=True)
