"""In every layout, the gradient is that of each sample alone, as its processor and its model make it."""

import copy

import pytest
import torch
from transformers import TrainerCallback

from axo_core import AxolotlTrainer, prepare_dataset
from axo_core.loading.towers import choose_trained_towers, tower_weights
from tests import reference
from tests.sweep import images as sweep
from tests.sweep.image_families import image_family
from tests.training import make_trainer, one_step, with_lora
from tests.vision import alone
from tests.vision.alone import CHATS, OTHER, RECORDS, TALL, WIDE, expected_gradients, mean_loss, said, user

NAMED = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4/large", "mistral3", "llava", "internvl", "smolvlm"]
PACKED = {"sample_packing": True, "max_seq_length": 2048}
ONE_BATCH = {"per_device_train_batch_size": 8}
LAYOUTS = {
    "default": ONE_BATCH,
    "padded": {**ONE_BATCH, "padding_free": False},
    "one at a time": {"gradient_accumulation_steps": 8},
    "real rows": {**PACKED, "max_seq_length": 256, "multipack_real_batches": True, "per_device_train_batch_size": 8},
    "passes": {**PACKED, "tree_packing": True, "max_tokens_per_pass": 100},
    "full logits": {**PACKED, "fused_loss": False},
    "checkpointing": {**PACKED, "activation_checkpointing": True},
    "workers": {**ONE_BATCH, "dataloader_num_workers": 1},
}
pytestmark = pytest.mark.filterwarnings("error:.*as padded batches")


def trainer_of(folder, model, processor, records=RECORDS, cls=AxolotlTrainer, parts=None, **options):
    parts = {"processing_class": processor, **(parts or {})}
    return make_trainer(folder, model, prepare_dataset(records, processor), cls, parts, **options)


def step_error(folder, model, processor, **options):
    expected = expected_gradients(model, mean_loss(processor, CHATS))
    found, _ = one_step(trainer_of(folder, model, processor, **options))
    assert found.keys() <= {name for name, weight in model.named_parameters() if weight.requires_grad}
    return reference.relative_error(found, expected)


@pytest.mark.slow_except("qwen2_5_vl-none", "qwen3_vl-all", "gemma3-all", "gemma4/large-all", "smolvlm-all")
@pytest.mark.parametrize("tower", ["all", "none"])
@pytest.mark.parametrize("family", NAMED)
def test_packed(tmp_path, family, tower):
    model, processor = image_family(family)
    choose_trained_towers(model, tower)
    assert any(weight.requires_grad for weight in tower_weights(model)) == (tower == "all")
    assert step_error(tmp_path, model, processor, **PACKED, tree_packing=tower == "all") < 1e-5


@pytest.mark.slow_cases("gemma3-*")
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("qwen3_vl", name) for name in LAYOUTS),
        *(("gemma3", name) for name in ("default", "real rows", "checkpointing")),
    ],
)
def test_other_layouts(tmp_path, family, layout):
    assert step_error(tmp_path, *image_family(family), **LAYOUTS[layout]) < 1e-5


def test_lora_on_the_tower_too(tmp_path):
    model, processor = image_family("qwen2_5_vl")
    assert step_error(tmp_path, with_lora(model), processor, **PACKED) < 1e-5


@pytest.mark.parametrize(("family", "lost"), [("qwen3_vl", "_positions"), ("gemma3", "two_way_blocks")])
def test_a_model_that_fails_the_probe_trains_padded_and_says_why(tmp_path, monkeypatch, family, lost):
    if lost == "_positions":
        monkeypatch.setattr("axo_core.model.patches.images.ImageHook._positions", lambda *given: given[-1])
    else:
        monkeypatch.setattr("axo_core.model.patches.images.two_way_blocks", lambda blocks, _: blocks)
    lone_rows = {**PACKED, "sample_packing_bin_size": 1, "gradient_accumulation_steps": 8}
    for layout in (PACKED, lone_rows) if lost == "_positions" else (ONE_BATCH,):
        with pytest.warns(UserWarning, match="as padded batches, because a sample with images has other logits"):
            assert step_error(tmp_path, *image_family(family), **layout) < 1e-5


def test_a_model_that_fails_the_probe_is_distilled_padded(tmp_path, monkeypatch):
    def step():
        parts = {"teacher_model": image_family("gemma3", seed=1)[0]}
        return one_step(trainer_of(tmp_path, *image_family("gemma3"), parts=parts, objective="distill", **PACKED))

    expected, packed_log = step()
    monkeypatch.setattr("axo_core.model.patches.images.two_way_blocks", lambda blocks, _: blocks)
    with pytest.warns(UserWarning, match="as padded batches"):
        found, log = step()
    assert reference.relative_error(found, expected) < 1e-5
    assert log["distill_divergence"] == pytest.approx(packed_log["distill_divergence"], rel=1e-4)


def test_another_models_processor_is_refused(tmp_path):
    with pytest.raises(ValueError, match="LlavaForConditionalGeneration cannot be trained on the images of Qwen3VL"):
        trainer_of(tmp_path, image_family("llava")[0], image_family("qwen3_vl")[1]).train()


def test_data_with_images_needs_the_processor_that_prepared_it(tmp_path):
    model, processor = image_family("qwen3_vl")
    data = prepare_dataset(RECORDS, processor)
    with pytest.raises(ValueError, match="Give the trainer the processor"):
        make_trainer(tmp_path, model, data, trainer_options={"processing_class": processor.tokenizer}).train()
    processor.image_processor.size = {"shortest_edge": 256, "longest_edge": 512}
    with pytest.raises(ValueError, match="other tokens than its sample has"):
        make_trainer(tmp_path, model, data, trainer_options={"processing_class": processor}, **PACKED).train()


class Counts(TrainerCallback):
    """The images that the tower and the tokens that the language model are given in training."""

    def __init__(self, model):
        self.images, self.tokens = [], []
        model.model.vision_tower.embeddings.register_forward_pre_hook(self._note(self.images, 0))
        model.get_input_embeddings().register_forward_pre_hook(self._note(self.tokens, 1))

    @staticmethod
    def _note(counts, axis):
        return lambda module, args: counts.append(args[0].shape[axis]) if module.training else None


@pytest.mark.parametrize("second", [WIDE, OTHER], ids=["equal", "different"])
def test_only_equal_images_are_shared(tmp_path, second):
    model, processor = image_family("llava")
    chats = [[user("Look at this one:", image, "What is it?"), said("Noise.")] for image in (WIDE, second)]
    expected, counts = expected_gradients(model, mean_loss(processor, chats)), Counts(model)
    trainer = trainer_of(
        tmp_path, model, processor, [{"messages": chat} for chat in chats], **PACKED, tree_packing=True
    )
    first, other = trainer.train_dataset
    assert first["input_ids"] == other["input_ids"]
    assert reference.relative_error(one_step(trainer)[0], expected) < 1e-5
    needed, before_image = first["length"] - 2, first["image_spans"][0]["start"]
    assert (counts.images, counts.tokens) == (([1], [needed]) if second is WIDE else ([2], [2 * needed - before_image]))


def test_an_image_is_encoded_once_wherever_it_stands(tmp_path):
    model, processor = image_family("llava")
    chats = [[user("A", WIDE, TALL), said("x")], [user("Another text", TALL, "and", WIDE, WIDE), said("y")]]
    expected, counts = expected_gradients(model, mean_loss(processor, chats)), Counts(model)
    found, _ = one_step(trainer_of(tmp_path, model, processor, [{"messages": chat} for chat in chats], **PACKED))
    assert reference.relative_error(found, expected) < 1e-5
    assert counts.images == [2]


@pytest.mark.slow_except("packed-none", "padded-projector")
@pytest.mark.parametrize("trained", ["none", "projector"])
@pytest.mark.parametrize("layout", [PACKED, LAYOUTS["padded"]], ids=["packed", "padded"])
def test_a_frozen_tower_keeps_no_activations(tmp_path, trained, layout):
    model, processor = image_family("gemma3")
    graphs = []
    model.model.vision_tower.register_forward_hook(lambda *call: graphs.append(call[2].last_hidden_state.grad_fn))
    options = {"train_vision": trained, "activation_checkpointing": True, **layout}
    found, _ = one_step(trainer_of(tmp_path, model, processor, **options))
    assert set(graphs) == {None}
    assert any("multi_modal_projector" in name for name in found) == (trained == "projector")


PROMPTS = [[user(WIDE, "What?")], [user(OTHER, "What?")], [user("Say it.")], [user(TALL, "and", WIDE)]]
PAIRS = [{"prompt": prompt, "chosen": "Good.", "rejected": "Not so good."} for prompt in PROMPTS]


def pair_logprobs(processor):
    return alone.answer_logprobs(processor, [[*p, said(text)] for p in PROMPTS for text in ("Good.", "Not so good.")])


@pytest.mark.slow_except("qwen2_5_vl")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_dpo_scores_the_reference_on_each_pairs_own_images(tmp_path, family):
    (model, processor), start = image_family(family), image_family(family, seed=1)[0]
    of_model = pair_logprobs(processor)
    with torch.no_grad():
        ref_logp = torch.stack([each.sum() for each in of_model(start)])

    def loss(model):
        chosen, rejected = (torch.stack([each.sum() for each in of_model(model)]) - ref_logp).view(-1, 2).T
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    expected, parts = expected_gradients(model, loss), {"ref_model": start}
    found, _ = one_step(trainer_of(tmp_path, model, processor, PAIRS, parts=parts, objective="dpo", **ONE_BATCH))
    assert reference.relative_error(found, expected) < 1e-5


def test_kto_pairs_each_image_with_the_completion_before_it(tmp_path):
    (model, processor), start = image_family("qwen3_vl"), image_family("qwen3_vl", seed=1)[0]
    texts, labels = ["Yes.", "No.", "Maybe.", "Never."], [True, False, False, True]
    rows = [{"prompt": p, "completion": t, "label": x} for p, t, x in zip(PROMPTS, texts, labels, strict=True)]
    chats = [[*prompt, said(texts[at - back])] for back in (0, 1) for at, prompt in enumerate(PROMPTS)]
    of_model = alone.answer_logprobs(processor, chats)
    with torch.no_grad():
        ref_logp = torch.stack([each.sum() for each in of_model(start)])

    def loss(model):
        own, mismatched = (torch.stack([each.sum() for each in of_model(model)]) - ref_logp).view(2, -1)
        advantage = 0.1 * (own - mismatched.mean().clamp(min=0).detach())
        return (1 - torch.where(torch.tensor(labels), advantage, -advantage).sigmoid()).mean()

    expected, data = expected_gradients(model, loss), prepare_dataset(rows, processor, unpaired=True)
    parts = {"ref_model": start, "processing_class": processor}
    found, _ = one_step(make_trainer(tmp_path, model, data, trainer_options=parts, objective="kto", **ONE_BATCH))
    assert reference.relative_error(found, expected) < 1e-5


def test_orpo_trains_the_prompts_text_and_not_its_images(tmp_path):
    model, processor = image_family("llava")
    of_model = pair_logprobs(processor)
    chosen = [alone.inputs_of(processor, [*prompt, said("Good.")]) for prompt in PROMPTS]

    def loss(model):
        likelihoods = [alone.logprobs(model, x)[x["input_ids"][0, 1:] != model.config.image_token_id] for x in chosen]
        good, bad = torch.stack([each.mean() for each in of_model(model)]).view(-1, 2).T
        odds = torch.logit(good.exp()) - torch.logit(bad.exp())
        return (-torch.stack([x.mean() for x in likelihoods]) - 0.5 * torch.nn.functional.logsigmoid(odds)).mean()

    expected = expected_gradients(model, loss)
    found, _ = one_step(trainer_of(tmp_path, model, processor, PAIRS, orpo_alpha=0.5, **ONE_BATCH))
    assert reference.relative_error(found, expected) < 1e-5


def calling(call):
    class Subclass(AxolotlTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits, targets = call(model, inputs).logits.flatten(0, 1), inputs["shift_labels"].flatten()
            return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    return Subclass


@pytest.mark.parametrize("layout", [PACKED, ONE_BATCH], ids=["packed", "padded"])
@pytest.mark.parametrize("keys", ["all", "text"])
def test_a_subclasss_own_call_has_the_images(tmp_path, layout, keys):
    def call(model, inputs):
        text = {"input_ids": inputs["input_ids"], "attention_mask": inputs.get("attention_mask")}
        return model(**inputs) if keys == "all" else model(**text)

    assert step_error(tmp_path, *image_family("qwen3_vl"), cls=calling(call), **layout) < 1e-5


def test_a_call_that_would_lose_the_images_is_refused(tmp_path):
    model, processor = image_family("llava")
    flipped = calling(lambda model, inputs: model(input_ids=inputs["input_ids"].flip(0)))
    with pytest.raises(ValueError, match="image tokens without their images"):
        trainer_of(tmp_path, copy.deepcopy(model), processor, cls=flipped, **ONE_BATCH).train()
    stranger = copy.deepcopy(model)
    with pytest.raises(ValueError, match="cannot read a batch's images"):
        trainer_of(tmp_path, model, processor, cls=calling(lambda _, inputs: stranger(**inputs)), **ONE_BATCH).train()


def test_evaluation_and_prediction(tmp_path):
    model, processor = image_family("qwen3_vl")
    with torch.no_grad():
        expected = mean_loss(processor, CHATS)(model).item()
    trainer = trainer_of(tmp_path, model, processor, per_device_eval_batch_size=2)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    predicted = trainer.predict(trainer.train_dataset)
    assert predicted.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert len(predicted.predictions) == len(CHATS)
    assert trainer.check_exactness()


def test_mixed_precision_passes_the_probe(tmp_path):
    assert step_error(tmp_path, *image_family("gemma3"), **PACKED, bf16=True) < 0.1


def test_the_manuals_table():
    results = sweep.read()
    assert {results[family].status for family in NAMED} == {sweep.EXACT}
    assert not {sweep.WRONG, sweep.CRASHED, sweep.NOT_BUILT} & {result.status for result in results.values()}


UNUSUAL = {
    "gemma4": "layers that share their keys",
    "chameleon/completion": "features from the embeddings of text",
    "ernie4_5_vl_moe": "experts for the tokens around an image",
    "granite4_vision": "features that name their layer",
    "hunyuan_vl": "positions that count a batch's images",
    "minicpmv4_6": "numbered images, and pixels that are not stacked",
    "ovis2_5": "no features without tokens",
    "mllama": "cross-attention",
}


@pytest.mark.slow_except("cross-attention", "positions that count*")
@pytest.mark.parametrize("family", UNUSUAL, ids=UNUSUAL.values())
def test_an_unusual_family_is_as_the_table_says(family):
    assert sweep.try_family(family) == sweep.read()[family]


def test_a_type_on_a_token_outside_the_image_is_refused():
    processor = image_family("ernie4_5_vl_moe")[1]
    template, processor.chat_template = processor.chat_template, None
    with pytest.raises(ValueError, match="does more to a sample with an image"):
        prepare_dataset(RECORDS[2:], processor, chat_template=template)
