"""Every load restores every trained tensor, or changes nothing and names what does not fit."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, PromptEncoderConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from axo_core import AxolotlTrainer
from axo_core.checkpoint.manifest import seal
from tests.checkpoint.runs import assert_continues, axolotl_trainer, small_model, train
from tests.sweep.families import family_model
from tests.training import with_lora

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
BEST = {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "score"}


class ValueTrainer(AxolotlTrainer):
    """Trains the model's `value_head` too, if it has one. The model is best at step 2."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not hasattr(self.model, "value_head"):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**inputs, output_hidden_states=True)
        return outputs.loss + self.model.value_head(outputs.hidden_states[-1].flatten(0, 1)).square().mean()

    def evaluate(self, *args, **kwargs):
        if self.state.global_step == 2:
            self.best = copy.deepcopy(self.model.state_dict())
        return {"eval_score": -abs(self.state.global_step - 2)}


def named(*names):
    model = get_peft_model(small_model(), LoraConfig(**LORA), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, LoraConfig(**LORA))
    model.base_model.set_adapter(list(names))
    return model


def with_value_head(model):
    model.value_head = torch.nn.Sequential(torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1))
    return model


def added_by_transformers():
    model = small_model()
    model.add_adapter(LoraConfig(**LORA), "mine")
    return model


def with_a_trained_norm():
    model = named("default")
    model.get_base_model().model.norm.weight.requires_grad_()
    return model


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
MODELS = {
    "a named adapter": lambda: named("policy"),
    "two trained adapters": lambda: named("default", "second"),
    "a value head beside LoRA": lambda: with_value_head(named("default")),
    "a value head on a whole model": lambda: with_value_head(small_model()),
    "a base weight beside LoRA": with_a_trained_norm,
    "modules to save": lambda: get_peft_model(small_model(), LoraConfig(**LORA, modules_to_save=["lm_head"])),
    "trained tokens": lambda: get_peft_model(small_model(), LoraConfig(**LORA, trainable_token_indices=[4, 5])),
    "transformers' own add_adapter": added_by_transformers,
    "prompt tuning": lambda: get_peft_model(small_model(), PromptTuningConfig(**PROMPT)),
    "a prompt encoder": lambda: get_peft_model(small_model(), PromptEncoderConfig(**PROMPT, encoder_hidden_size=8)),
}


def build(folder, make, seed=0, **options):
    torch.manual_seed(seed)
    return axolotl_trainer(
        folder, model=make(), cls=ValueTrainer, **{"sample_packing": False, "max_steps": 4, **options}
    )


@pytest.mark.parametrize("kind", MODELS)
def test_a_resume_and_the_best_model_restore_all_that_is_trained(tmp_path, kind):
    unbroken = build(tmp_path / "unbroken", MODELS[kind], **BEST)
    record = train(unbroken)
    torch.testing.assert_close(unbroken.model.state_dict(), unbroken.best, rtol=0, atol=0)
    resumed = build(tmp_path / "resumed", MODELS[kind], seed=1, **BEST)
    assert_continues(train(resumed, tmp_path / "unbroken" / "checkpoint-1"), record, after=1)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.best, rtol=0, atol=0)


def test_save_model_keeps_a_value_head(tmp_path):
    trainer = build(tmp_path, MODELS["a value head beside LoRA"])
    trainer.save_model()
    expected = {f"value_head.{name}": x for name, x in trainer.model.value_head.state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "trained_parts.safetensors"), expected)


def test_a_lone_adapter_resumes_under_another_name(tmp_path):
    record = train(build(tmp_path, lambda: named("default")))
    resumed = train(build(tmp_path, lambda: named("policy"), seed=1), tmp_path / "checkpoint-2")
    assert resumed.logs == record.logs


def edited(folder, file, edit):
    tensors = {name: x.clone() for name, x in load_file(folder / file).items()}
    edit(tensors)
    save_file(tensors, folder / file)
    seal(folder)


EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"
DOWN = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
MOE, ADAPTED = (lambda: family_model("qwen3_moe", torch.initial_seed())), (lambda: named("default"))


@pytest.mark.parametrize(
    ("make", "edit", "message"),
    [
        (MOE, lambda x: x.pop("model.norm.weight"), r"lacks these trained tensors: model\.norm\.weight"),
        (MOE, lambda x: x.pop(EXPERT), r"another shape: model\.layers\.1\.mlp\.experts\.down_proj"),
        (MOE, lambda x: x.pop(EXPERT.replace("down", "up")), r"lacks .*layers\.1\.mlp\.experts\.gate_up_proj"),
        (MOE, lambda x: x.update({"score.weight": torch.ones(2)}), r"of its tensors: score\.weight"),
        (ADAPTED, lambda x: x.pop(DOWN), r"lacks these trained tensors: .*q_proj\.lora_A"),
        (ADAPTED, lambda x: x.update({DOWN.replace("q_", "k_"): x[DOWN] + 1}), r"of its tensors: .*k_proj\.lora_A"),
        (ADAPTED, lambda x: x.update({DOWN: torch.ones(2, 2)}), r"another shape: .*q_proj\.lora_A"),
    ],
)
def test_a_tensor_that_is_missing_or_left_over_is_named_and_nothing_is_loaded(tmp_path, make, edit, message):
    build(tmp_path, make, max_steps=1).train()
    edited(tmp_path / "checkpoint-1", "model.safetensors" if make is MOE else "adapter_model.safetensors", edit)
    trainer = build(tmp_path, make, seed=1)
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(ValueError, match=message):
        trainer.train(True)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_a_checkpoint_that_never_held_the_value_head_is_refused(tmp_path):
    make, folder = MODELS["a value head beside LoRA"], tmp_path / "checkpoint-1"
    build(tmp_path, make, max_steps=1).train()
    for name in ("trained_parts.safetensors", "settings.json"):  # as the first release left it
        (folder / name).unlink()
    seal(folder)
    with pytest.raises(ValueError, match=r"lacks these trained tensors: value_head\.0\.weight"):
        build(tmp_path, make).train(True)


def test_other_frozen_parts_are_refused_by_name(tmp_path):
    def frozen(part):
        model = small_model()
        getattr(model.model.layers[0].mlp, part).requires_grad_(False)
        return model

    build(tmp_path, lambda: frozen("up_proj"), max_steps=1).train()
    with pytest.raises(ValueError, match=r"trained tensors: \S*up_proj.weight; .*of its tensors: \S*gate_proj"):
        build(tmp_path, lambda: frozen("gate_proj")).train(True)


def test_an_adapter_and_a_whole_model_are_not_mistaken_for_each_other(tmp_path):
    for make, other in ((small_model, ADAPTED), (ADAPTED, small_model)):
        build(tmp_path, make, max_steps=1, save_only_model=True).train()
        with pytest.raises(ValueError, match=r"does not fit this model|the model has none"):
            build(tmp_path, other).train(True)


def test_shards_and_a_model_from_the_hubs_names(tmp_path):
    family_model("mixtral").save_pretrained(tmp_path / "base")

    def make():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    record, folder = train(build(tmp_path / "run", make)), tmp_path / "run" / "checkpoint-2"
    saved = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))
    (folder / "model.safetensors").unlink()
    saved.save_pretrained(folder, max_shard_size=3000)  # one layer's experts lie in several shards
    seal(folder)
    assert_continues(train(build(tmp_path / "run", make), folder), record, after=2)


def test_the_best_model_between_two_saves_is_kept(tmp_path):
    trainer = build(tmp_path, small_model, **BEST, eval_steps=1, save_steps=3)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), trainer.best, rtol=0, atol=0)


def test_the_best_model_is_found_after_the_run_has_moved(tmp_path):
    first = build(tmp_path / "old", lambda: with_lora(small_model()), **BEST)
    first.train()
    shutil.move(tmp_path / "old", tmp_path / "new")
    resumed = build(tmp_path / "new", lambda: with_lora(small_model()), **BEST)
    resumed.train(True)
    torch.testing.assert_close(resumed.model.state_dict(), first.best, rtol=0, atol=0)
