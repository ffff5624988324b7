"""`token_scores` and `sample_sums` in a subclass's own loss."""

import pytest
import torch

from axo_core import AxolotlTrainer
from tests import reference
from tests.checkpoint.jobs import fork
from tests.objectives import formulas
from tests.objectives.test_exact import PACKED, PAIRS, ROWS
from tests.parallel.steps import step_error
from tests.tiny import tiny_model
from tests.training import make_trainer

CHOSEN = [5, 9, 9]


class PerSample(AxolotlTrainer):
    """A loss that is not linear in a sample's sum, so that a sum over half a row would show."""

    def count_items(self, batch):
        return batch["segments"].samples if "segments" in batch else len(batch["input_ids"])

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = torch.tensor(CHOSEN).expand(*inputs["input_ids"].shape, -1)
        s = self.token_scores(model, inputs, temperature=0.7, entropy=True, token_ids=ids, hidden_states=True)
        values = s.logprobs + 0.5 * s.entropy + 0.1 * s.selected.sum(-1) + s.hidden_states[..., 3]
        return (self.sample_sums(values, inputs) / 20).square().sum() / num_items_in_batch


def per_sample(model):
    total = 0
    for row in ROWS:
        ids = torch.tensor(row["input_ids"])
        output = model(input_ids=ids[None], output_hidden_states=True)
        logp = (output.logits[0, :-1] / 0.7).log_softmax(1)
        values = logp.gather(1, ids[1:, None])[:, 0] - 0.5 * (logp.exp() * logp).sum(1) + 0.1 * logp[:, CHOSEN].sum(1)
        total += ((values + output.hidden_states[-1][0, :-1, 3])[reference.trained(row["labels"])].sum() / 20) ** 2
    return total / len(ROWS)


class PerResponse(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logp = self.sample_sums(self.token_logprobs(model, inputs), inputs, by="response")
        means = logp / self.sample_sums(inputs["shift_labels"] != -100, inputs, by="response")
        return -torch.nn.functional.logsigmoid(2 * (means[:, 0] - means[:, 1]) - 0.5).sum() / num_items_in_batch


def errors(folder, **layout):
    pairs = {"cls": PerResponse, "orpo_alpha": 0.1, **layout}
    return (
        step_error(
            folder, tiny_model("gemma2", attn_implementation="eager"), ROWS, per_sample, cls=PerSample, **layout
        ),
        step_error(folder, tiny_model(), PAIRS, lambda model: formulas.simpo(model, None, PAIRS), **pairs),
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"per_device_train_batch_size": 4},
        {"per_device_train_batch_size": 4, "padding_free": False},
        PACKED,
        {**PACKED, "fused_loss": False},
    ],
)
def test_one_process(tmp_path, layout):
    assert max(errors(tmp_path, **layout)) < 1e-5


@pytest.mark.parametrize("degree", [1, 2])
def test_two_ranks_need_no_factor_and_log_the_true_value(tmp_path, degree):
    assert max(fork(errors, tmp_path, ranks=2, sequence_parallel_degree=degree, **PACKED)[0]) < 1e-5


def test_wrong_shapes(tmp_path):
    trainer = make_trainer(tmp_path, tiny_model(), ROWS, **PACKED)
    batch = next(iter(trainer.get_train_dataloader()))
    with pytest.raises(ValueError, match=r"must be \[rows, tokens, k\]"):
        trainer.token_scores(trainer.model, batch, token_ids=batch["input_ids"])
    with pytest.raises(ValueError, match="shaped as `shift_labels`"):
        trainer.sample_sums(batch["input_ids"][:, 1:], batch)
    with pytest.raises(ValueError, match="packed batch of groups"):
        trainer.sample_sums(batch["input_ids"], batch, by="response")


def test_a_subclass_keeps_its_own_attributes_for_other_models(tmp_path):
    class Own(AxolotlTrainer):
        def __init__(self, *args, ref_model=None, **kwargs):
            self.ref_model, self.teacher_model = ref_model, "mine"
            super().__init__(*args, **kwargs)

    trainer = make_trainer(tmp_path, tiny_model(), ROWS, Own, {"ref_model": "mine"}, max_steps=1)
    trainer.train()
    assert (trainer.ref_model, trainer.teacher_model) == ("mine", "mine")
