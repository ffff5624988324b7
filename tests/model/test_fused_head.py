import copy
from types import MethodType

import pytest
import torch

from axo_core import Objective, PackedCollator
from axo_core.model.dropout import dropout_rates, zeroed
from axo_core.model.forward import Scorer, ScoreRequest
from axo_kernels import chunked
from tests import reference
from tests.tiny import VOCAB, tiny_model, token_rows
from tests.training import make_trainer, one_step, with_lora

START = list(range(20, 32))
ROWS = [
    {"input_ids": START + row["input_ids"], "labels": (START if i else [-100] * 12) + row["labels"]}
    for i, row in enumerate(token_rows([14, 9, 3]))
]
PACKED = {"sample_packing": True, "max_seq_length": 48, "gradient_accumulation_steps": 2}


def with_bias():
    model = tiny_model("phi")
    torch.nn.init.normal_(model.lm_head.bias, generator=torch.Generator().manual_seed(0))
    return model


FUSED = {
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "bias": with_bias,
    "soft-cap": lambda: tiny_model("gemma2"),
    "scale": lambda: tiny_model("cohere", logit_scale=0.3),
    "divisor": lambda: tiny_model("granite", logits_scaling=4.0),
    "lora on the head": lambda: with_lora(with_bias(), target_modules=["q_proj", "lm_head"], lora_alpha=12),
    "saved head": lambda: with_lora(tiny_model(), modules_to_save=["lm_head"]),
}


def with_changed_logits(change):
    model = tiny_model()

    def hook(module, args, kwargs, output):
        output["logits"] = change(output["logits"])
        if kwargs.get("labels") is not None:
            output["loss"] = module.loss_function(output["logits"], kwargs["labels"], module.vocab_size)

    model.register_forward_hook(hook, with_kwargs=True)
    return model


UNKNOWN = {
    "a cap that small logits do not show": lambda: with_changed_logits(lambda logits: logits.clamp(max=50)),
    "a scale": lambda: with_changed_logits(lambda logits: logits * 1.01),
    "dora": lambda: with_lora(tiny_model(), target_modules=["lm_head"], use_dora=True),
}


def train_and_compare(folder, model):
    alone = reference.reference_copy(model)
    expected = reference.gradients(alone, reference.token_loss(alone, ROWS))
    trainer = make_trainer(folder, model, ROWS, **PACKED)
    widths = []

    def note(module, args, output):
        if torch.is_grad_enabled():  # and not in the probes, which a new hook sets off
            widths.append(output["logits"].shape[-1:])

    model.register_forward_hook(note)
    assert reference.relative_error(one_step(trainer)[0], expected) < 1e-5
    return (model.config.vocab_size,) in widths


@pytest.mark.parametrize("kind", FUSED)
def test_known_heads_are_fused_and_exact(tmp_path, kind):
    assert not train_and_compare(tmp_path, FUSED[kind]())


@pytest.mark.parametrize("kind", UNKNOWN)
def test_unknown_heads_fall_back_to_logits_with_one_warning(tmp_path, kind):
    with pytest.warns(UserWarning, match="without the fused loss") as caught:
        assert train_and_compare(tmp_path, UNKNOWN[kind]())
    assert sum("fused loss" in str(warning.message) for warning in caught) == 1


def test_a_shared_start_goes_through_the_model_once():
    model = tiny_model()
    scorer, batch, sizes = Scorer(model), PackedCollator()([ROWS]), []
    assert scorer.refusal(branches=True) is None
    assert scorer.can_fuse()
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    fused, plain = (scorer.score(model, batch, ScoreRequest(fuse)) for fuse in (True, False))
    assert sizes == [62 - 2 * 12 - 3, 62]
    assert torch.allclose(fused.values, plain.values, atol=1e-5)
    assert (fused.values[batch["shift_labels"] == -100] == 0).all()


@pytest.mark.parametrize("fused", [True, False])
def test_a_mixture_of_experts_keeps_its_balancing_loss(tmp_path, fused):
    model = tiny_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    stock = copy.deepcopy(model)
    outputs = stock(**PackedCollator()([ROWS]))
    assert outputs.aux_loss > 1
    found, log = one_step(make_trainer(tmp_path, model, ROWS, sample_packing=True, fused_loss=fused))
    assert log["loss"] == pytest.approx(outputs.loss.item(), rel=1e-5)
    assert reference.relative_error(found, reference.gradients(stock, outputs.loss)) < 1e-5


def test_a_model_with_a_further_loss_term_keeps_it(tmp_path):
    model = tiny_model()
    stock_loss = model.loss_function
    model.loss_function = lambda logits, **rest: stock_loss(logits=logits, **rest) + 0.01 * logits.square().mean()
    expected = model(**PackedCollator()([ROWS])).loss.item()
    with pytest.warns(UserWarning, match="own loss is not the plain"):
        _, log = one_step(make_trainer(tmp_path, model, ROWS, sample_packing=True))
    assert log["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_scaled_float16_loss_has_the_scaled_gradient():
    model = tiny_model()
    alone = reference.reference_copy(model)
    expected = reference.gradients(alone, reference.token_loss(alone, ROWS) * 1024)
    scorer, batch = Scorer(model), PackedCollator()([ROWS])
    assert scorer.refusal(branches=True) is None
    with torch.autocast("cpu", torch.float16):
        loss = (
            scorer.score(model, batch, ScoreRequest(fuse=True, reduce=True)).values
            / (batch["shift_labels"] != -100).sum()
        )
    assert scorer.can_fuse()
    assert reference.relative_error(reference.gradients(model, loss * 1024), expected) < 5e-3


def test_a_trained_model_can_be_copied_resized_and_trained_again(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    make_trainer(tmp_path, model, ROWS, **PACKED).train()
    assert not train_and_compare(tmp_path, copy.deepcopy(model))
    model.resize_token_embeddings(300, mean_resizing=False)
    assert not train_and_compare(tmp_path, model)


@pytest.mark.parametrize("label", [-1, 10**6])
def test_a_label_outside_the_vocabulary_is_refused(tmp_path, label):
    rows = [{"input_ids": [3, 4, 5, 6], "labels": [-100, 4, label, 6]}]
    with pytest.raises(ValueError, match=f"is {label}, but the head has"):
        make_trainer(tmp_path, tiny_model(), rows, **PACKED).train()


def test_a_model_with_ligers_forward_is_fused(tmp_path):
    llama = pytest.importorskip("liger_kernel.transformers.model.llama")
    model = tiny_model()
    alone = reference.reference_copy(model)
    model.forward = MethodType(llama.lce_forward, model)
    trainer = make_trainer(tmp_path, model, ROWS, **PACKED)
    expected = reference.gradients(alone, reference.token_loss(alone, ROWS))
    assert reference.relative_error(one_step(trainer)[0], expected) < 1e-5
    assert trainer._runner.scorer(model).can_fuse()


@pytest.mark.parametrize("layout", [{}, {"padding_free": False}], ids=["default", "padded"])
def test_an_objective_over_targets_may_forecast_its_loss(tmp_path, monkeypatch, layout):
    forecasts = []

    class Squares(Objective):
        def loss(self, batch, scores):
            return scores.values.square().sum(), {}

        def forecast(self, batch):
            return lambda logprobs: forecasts.append(batch) or logprobs.square().sum()

    monkeypatch.setattr(chunked, "CHUNK_BYTES", 8 * VOCAB * 4)
    alone = reference.reference_copy(tiny_model())
    expected = reference.gradients(alone, reference.token_loss(alone, ROWS, lambda _, logprobs: -logprobs.square()))
    options = {"per_device_train_batch_size": 3, "trainer_options": {"objective": Squares()}, **layout}
    found, _ = one_step(make_trainer(tmp_path, tiny_model(), ROWS, **options))
    assert reference.relative_error(found, expected) < 1e-5
    assert len(forecasts) == len(ROWS)


def test_turning_dropout_off_leaves_the_head_fused():
    model = tiny_model("gpt2", resid_pdrop=0.5)
    scorer = Scorer(model)
    with zeroed(dropout_rates(model)):
        assert model.config.resid_pdrop == 0
        assert scorer.can_fuse()
