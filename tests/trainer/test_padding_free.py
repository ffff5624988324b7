"""By default the model gets each micro-batch in one row. The result, and what the user's code sees, stay the same."""

from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, LlamaForCausalLM, TrainerCallback
from transformers.loss.loss_utils import ForCausalLMLoss

from axo_core import AxolotlTrainer
from tests import reference
from tests.sweep.families import family_model
from tests.tiny import tiny_config, tiny_model, tiny_tokenizer, token_rows
from tests.trainer.test_passes import OBJECTIVES, PREFIX, ROWS
from tests.training import arguments, make_trainer, with_lora

SGD = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}


@pytest.fixture
def shapes(monkeypatch):
    """Those of the ids that models embed with a gradient. A hook would count as the user's code."""
    seen, embed = [], torch.nn.functional.embedding

    def watched(ids, *args):
        if torch.is_grad_enabled():
            seen.append(tuple(ids.shape))
        return embed(ids, *args)

    monkeypatch.setattr(torch.nn.functional, "embedding", watched)
    return seen


def run(folder, build=tiny_model, rows=ROWS, cls=AxolotlTrainer, parts=dict, **options):
    """The trainer, and what its run has added to each weight."""
    model = build()
    start = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    trainer = make_trainer(folder, model, rows, cls, parts(), **{**SGD, **options})
    trainer.train()
    return trainer, {name: model.get_parameter(name).detach() - weight for name, weight in start.items()}


def compare(folder, shapes, **options):
    """Asserts that the default ends as `padding_free=False` does. Gives both trainers, and the default's shapes."""
    default, found = run(folder, **options)
    default_shapes = shapes.copy()
    shapes.clear()
    padded, expected = run(folder, **options, padding_free=False)
    assert default.state.global_step == padded.state.global_step
    assert reference.relative_error(found, expected) < 1e-5
    return default, padded, default_shapes


def in_one_row(shapes):
    return {rows for rows, _ in shapes} == {1}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_ends_and_evaluates_as_it_does_padded(tmp_path, shapes, objective):
    rows, _, own, parts = OBJECTIVES[objective]
    default, padded, seen = compare(tmp_path, shapes, rows=rows, parts=parts, num_train_epochs=2, **own)
    assert in_one_row(seen)
    assert not in_one_row(shapes)
    assert default.evaluate(rows)["eval_loss"] == pytest.approx(padded.evaluate(rows)["eval_loss"], rel=1e-5)


def balanced_moe():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    return tiny_model("mixtral", **options)


def collating(collator):
    return {"parts": lambda: {"data_collator": collator}}


def seq2seq(side="right", **options):
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = side
    return DataCollatorForSeq2Seq(tokenizer, **options)


UNPADDED = {
    "a stream": {"rows": Dataset.from_list(ROWS).to_iterable_dataset(), "max_steps": 3},
    "LoRA, recomputed": {"build": lambda: with_lora(tiny_model()), "activation_checkpointing": True},
    "learned positions": {"build": lambda: tiny_model("gpt2")},
    "a load-balancing loss": {"build": balanced_moe},
    "a collator": collating(seq2seq(pad_to_multiple_of=16)),
    "unread columns": {"rows": [{**row, "weight": 1.0, "note": "a"} for row in ROWS], "remove_unused_columns": False},
    "full logits": {"fused_loss": False},
    "several passes": {"max_tokens_per_pass": 12},
}


@pytest.mark.parametrize("case", UNPADDED)
def test_these_run_in_one_row(tmp_path, shapes, case):
    assert in_one_row(compare(tmp_path, shapes, **UNPADDED[case])[2])


def test_only_the_tokens_that_count_are_computed(tmp_path, shapes):
    first, second = (PREFIX + row["input_ids"] for row in token_rows([4, 6]))
    rows = [{"input_ids": ids, "labels": ids} for ids in (first, second, [7, 8, 9])]
    trainer, _ = run(tmp_path, rows=rows)
    assert shapes == [(1, len(PREFIX) + 3 + 5 + 2)]  # a last token predicts nothing
    capabilities = trainer._runner.scorer(trainer.model).capabilities
    assert capabilities.fused_head
    assert capabilities.fused_layers


def test_dropout_stays_on(tmp_path, shapes):
    def build(rate):
        return lambda: with_lora(tiny_model(), lora_dropout=rate)

    (_, noisy), (_, again), (_, quiet) = (run(tmp_path, build(rate)) for rate in (0.5, 0.5, 0.0))
    assert in_one_row(shapes)
    assert reference.relative_error(noisy, again) == 0
    assert reference.relative_error(noisy, quiet) > 0.1


def test_padding_does_not_count_towards_a_pass(tmp_path, shapes):
    run(tmp_path, rows=token_rows([20, 3, 3]), max_tokens_per_pass=26)
    assert len(shapes) == 1


def gpt2():
    return tiny_model("gpt2")


def long_rope():
    return tiny_model(max_position_embeddings=24, rope_parameters={"rope_type": "dynamic", "factor": 4.0})


def restarting(rows):
    """With a mask, transformers lets a token see past a restart."""
    batch = seq2seq()(rows)
    positions = torch.arange(batch["input_ids"].shape[1]) % 4
    return {**batch, "position_ids": positions.expand_as(batch["input_ids"])}


def by_distance(rows):
    batch = seq2seq()(rows)
    indices = torch.arange(batch["input_ids"].shape[1])
    is_near = (indices[:, None] - indices).abs() < 3
    return {**batch, "attention_mask": is_near.tril().expand(len(rows), 1, -1, -1)}


# Each with the reason that `padding_free=True` gives, and whether the loss is still ours, which logs the accuracy.
PADDED = {
    "left padding": ({"build": gpt2, **collating(seq2seq("left"))}, "padded on the right", True),
    "trained padding": (collating(seq2seq(label_pad_token_id=0)), "labels on its padding", True),
    "a 4D mask": (collating(by_distance), "not shaped as", True),
    "restarting positions": (collating(restarting), "position_ids", True),
    "a flattening collator": (collating(DataCollatorWithFlattening()), "position_ids", True),
    "a bias over the row": ({"build": lambda: family_model("bloom"), "rows": token_rows([4, 9, 6])}, "Bloom", True),
    "dynamic RoPE": ({"build": long_rope, "rows": token_rows([30, 5, 9])}, "depends on the layout", True),
    "token types": (
        {"build": gpt2, "rows": [{**row, "token_type_ids": row["input_ids"]} for row in ROWS]},
        "`token_type_ids`",
        False,
    ),
    "NEFTune": ({"neftune_noise_alpha": 5.0}, "NEFTune", False),
    "label smoothing": ({"label_smoothing_factor": 0.1}, "label_smoothing_factor", False),
    "a loss function": (
        {"parts": lambda: {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()}},
        "compute_loss_func",
        False,
    ),
}


@pytest.mark.parametrize("case", PADDED)
def test_these_stay_padded_without_a_warning_or_are_refused(tmp_path, shapes, recwarn, caplog, case):
    options, reason, is_ours = PADDED[case]
    default, _, seen = compare(tmp_path, shapes, **options)
    assert seen == shapes
    assert ("mean_token_accuracy" in default.state.log_history[0]) == is_ours
    assert not [each for each in recwarn if "axo_core" in each.filename]
    assert not [each for each in caplog.records if each.name.startswith("axo_core") and each.levelname == "WARNING"]
    with pytest.raises(ValueError, match=f"padding_free=True, but .*{reason}"):
        run(tmp_path, **options, padding_free=True)


def described(value):
    """What a piece of user code is given: its type, and each tensor's values."""
    items = {name: each.tolist() for name, each in value.items() if torch.is_tensor(each)}
    return type(value), list(value), items


def sees_the_same(folder, options_for):
    """`options_for(seen)` makes a run whose code adds to that list."""
    found, expected = [], []
    _, weights = run(folder, **options_for(found))
    _, padded_weights = run(folder, **options_for(expected), padding_free=False)
    assert found
    assert found == expected
    assert reference.relative_error(weights, padded_weights) < 1e-5


def test_a_subclass_a_collator_and_a_callback_see_padded_batches(tmp_path, shapes):
    def options_for(seen):
        class Watching(AxolotlTrainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                seen.append((described(inputs), int(num_items_in_batch)))
                return super().training_step(model, inputs, num_items_in_batch)

            def prediction_step(self, model, inputs, *args, **kwargs):
                seen.append(described(inputs))
                return super().prediction_step(model, inputs, *args, **kwargs)

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                seen.append(described(inputs))
                inputs["labels"][:, :3] = -100
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        class Loading(TrainerCallback):
            def on_train_end(self, args, state, control, train_dataloader, **kwargs):
                seen.extend(map(described, train_dataloader))

        def collate(rows):
            seen.append(rows)
            return seq2seq()(rows)

        def metrics(prediction):
            seen.append((prediction.predictions.shape, prediction.label_ids.tolist()))
            return {}

        parts = {"data_collator": collate, "callbacks": [Loading()], "eval_dataset": ROWS, "compute_metrics": metrics}
        return {"cls": Watching, "parts": lambda: parts, "eval_strategy": "epoch"}

    sees_the_same(tmp_path, options_for)
    assert in_one_row(shapes[:3])


@pytest.mark.parametrize("call", ["model", "super"])
def test_a_loss_that_needs_logits_gets_padded_ones(tmp_path, call):
    def options_for(seen):
        class OnLogits(AxolotlTrainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                outputs = model(**inputs) if call == "model" else super().compute_loss(model, inputs, True)[1]
                seen.append(outputs.logits.shape)
                return outputs.logits.square().sum() / num_items_in_batch / 100

        return {"cls": OnLogits}

    sees_the_same(tmp_path, options_for)
    with pytest.raises(ValueError, match="compute_loss needs the logits of padded rows"):
        run(tmp_path, **options_for([]), padding_free=True)


def test_a_second_derivative_still_works(tmp_path, shapes):
    class Penalised(AxolotlTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
            return loss + sum(gradient.square().sum() for gradient in gradients)

    compare(tmp_path, shapes, build=lambda: tiny_model(attn_implementation="eager"), cls=Penalised)


def noting_calls(model, seen):
    return model.register_forward_hook(
        lambda _, args, kwargs, outputs: seen.append((described(kwargs), outputs.logits.shape)), with_kwargs=True
    )


def hook_from_the_start(seen):
    noting_calls(model := tiny_model(), seen)
    return {"build": lambda: model}


def hook_from_a_callback(seen):
    class Later(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                model.model.layers[0].register_forward_hook(lambda _, args, output: seen.append(output.shape))

    return {"parts": lambda: {"callbacks": [Later()]}}


def hook_for_one_call(seen):
    class Hooking(AxolotlTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with noting_calls(model, seen) if self.state.global_step else nullcontext():
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    return {"cls": Hooking}


def own_forward(seen):
    class Own(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            seen.append(input_ids.shape)
            outputs = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
            if self.training:
                outputs.loss = outputs.loss + outputs.logits.square().mean()
            return outputs

    torch.manual_seed(0)
    return {"build": lambda: Own(tiny_config())}


def own_loss_function(seen):
    def loss_function(logits, **keywords):
        seen.append(logits.shape)
        return ForCausalLMLoss(logits, **keywords)

    model = tiny_model()
    model.loss_function = loss_function
    return {"build": lambda: model}


@pytest.mark.parametrize(
    "options_for", [hook_from_the_start, hook_from_a_callback, hook_for_one_call, own_forward, own_loss_function]
)
def test_code_inside_the_model_sees_no_other_layout_and_no_probe(tmp_path, options_for):
    sees_the_same(tmp_path, options_for)


def test_when_it_is_asked_for_a_hook_sees_one_row(tmp_path, shapes):
    run(tmp_path, **hook_from_the_start([]), padding_free=True)
    assert in_one_row(shapes)


@pytest.mark.parametrize("options", [{"sample_packing": True}, {"sequence_parallel_degree": 2}])
def test_false_contradicts_a_packed_layout(tmp_path, options):
    with pytest.raises(ValueError, match="padding_free=False cannot go with"):
        arguments(tmp_path, padding_free=False, **options)
