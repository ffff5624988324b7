"""A model that changes after it was probed gives the gradient of the model as it then is, or a clear error."""

import copy
import random

import pytest
import torch
from peft import LoraConfig
from torch import nn
from transformers import TrainerCallback

from axo_core import AxolotlTrainer, PackedCollator, enable_packing
from axo_core.model import forward
from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import At, Stream
from tests.objectives import formulas
from tests.parallel.engines import engine
from tests.sweep.families import family_model
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer, with_lora

ROWS, PAIRS = token_rows([9, 14, 5, 11]), pair_rows([(5, 7, 3), (1, 2, 9), (8, 4, 6)])
PACKED = {"sample_packing": True, "max_seq_length": 64, "learning_rate": 0.05, "optim": "sgd"}
MOMENTS = ("built", "evaluated", "on_train_begin", "step 2", "step 3")
HEAD_TOO = {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"]}


def base(model):
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layer(model, index=0):
    return base(model).model.layers[index]


def scaled(module):
    module.register_forward_hook(lambda _, args, output: output * 1.5)


def hook_on_lora_b(model):
    head = base(model).lm_head
    scaled(head.lora_B["default"] if hasattr(head, "lora_B") else head)


def replace_heads_forward(model):
    own = base(model).lm_head.forward
    base(model).lm_head.forward = lambda hidden: own(hidden).tanh()


def hook_on_logits(model):
    def sharpen(_, args, output):
        output["logits"] = output["logits"] * 2

    model.register_forward_hook(sharpen)


def mix_tokens(model):
    layer(model).mlp.register_forward_hook(lambda _, args, output: output + output.roll(1, 1).cumsum(1) * 0.1)


def set_epsilon(model):
    for module in model.modules():
        for name in {"eps", "variance_epsilon"} & vars(module).keys():
            setattr(module, name, 0.5)


def narrow_window(model):
    base(model).config.sliding_window = 3
    for module in model.modules():
        if vars(module).get("sliding_window"):
            module.sliding_window = 3


def add_adapter(model):
    if hasattr(model, "peft_config") and "second" not in model.peft_config:
        with torch.random.fork_rng():
            model.add_adapter("second", LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])


def scale_adapter(model):
    for module in model.modules():
        if isinstance(getattr(module, "scaling", None), dict):
            module.scaling.update(dict.fromkeys(module.scaling, 0.3))


CHANGES = {
    "a hook on the head": lambda model: scaled(base(model).lm_head),
    "a hook on the head's lora_B": hook_on_lora_b,
    "another forward of the head": replace_heads_forward,
    "a hook on the logits": hook_on_logits,
    "a hook on a projection": lambda model: scaled(layer(model).mlp.down_proj),
    "a hook on a norm": lambda model: scaled(layer(model, 1).input_layernorm),
    "a hook that mixes tokens": mix_tokens,
    "another soft-cap": lambda model: setattr(base(model).config, "final_logit_softcapping", 0.7),
    "no soft-cap": lambda model: setattr(base(model).config, "final_logit_softcapping", None),
    "another epsilon": set_epsilon,
    "another window": narrow_window,
    "another activation": lambda model: setattr(layer(model).mlp, "act_fn", nn.Tanh()),
    "a frozen layer": lambda model: layer(model).requires_grad_(False),
    "an unfrozen norm": lambda model: base(model).model.norm.requires_grad_(True),
    "a further adapter": add_adapter,
    "another scale of the adapter": scale_adapter,
}


def gemma(lora):
    model = tiny_model("gemma2", attn_implementation="eager", tie_word_embeddings=False)
    return with_lora(model, **HEAD_TOO) if lora else model


class Twin(TrainerCallback):
    """Makes each change to the model and to a float64 twin, and compares each step's gradient with the twin's."""

    def __init__(self, make, plan, objective):
        self.model, self.twin, self.start = make(), make().double(), make().double()
        self.plan, self.objective, self.errors = plan, objective, []

    def change(self, moment):
        for each in (self.model, self.twin, self.start)[: 2 if moment.startswith("step") else 3]:
            for change in self.plan.get(moment, ()):
                # As in the stock Trainer, SFT has the model's own loss, which is made before such a hook runs.
                if each is self.model or change is not hook_on_logits or self.objective == "dpo":
                    change(each)
        self.twin.double()
        self.start.double()

    def on_train_begin(self, *args, **kwargs):
        self.change("on_train_begin")
        self.start.load_state_dict(self.model.state_dict())

    def on_step_begin(self, args, state, control, **kwargs):
        self.change(f"step {state.global_step + 1}")

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.twin.load_state_dict(self.model.state_dict())
        with reference.only_float64():
            if self.objective == "dpo":
                loss = formulas.dpo(self.twin, self.start, PAIRS, dpo_beta=1.0)
            else:
                loss = reference.token_loss(self.twin, ROWS)
            expected = reference.gradients(self.twin, loss)
        found = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        self.errors.append(reference.relative_error(found, expected))
        # The optimizer does not hold a weight that was added or unfrozen later.
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.data -= 0.05 * weight.grad


def errors(folder, make, plan, objective="sft", stream=False):
    twin = Twin(make, plan, objective)
    rows, own = (PAIRS, {"objective": "dpo", "dpo_beta": 1.0}) if objective == "dpo" else (ROWS, {})
    data = Stream(rows) if stream else rows
    trainer = make_trainer(
        folder, twin.model, data, trainer_options={"callbacks": [twin]}, max_steps=3, **PACKED, **own
    )
    twin.change("built")
    trainer.evaluate(rows)
    twin.change("evaluated")
    trainer.train()
    assert len(twin.errors) == 3
    return twin.errors


@pytest.mark.parametrize("name", [name for name in CHANGES if "mixes" not in name])
def test_each_change_in_mid_run_is_followed(tmp_path, name):
    lora = "adapter" in name or "lora" in name or "unfrozen" in name
    assert max(errors(tmp_path, lambda: gemma(lora), {"step 2": [CHANGES[name]]})) < 1e-5


@pytest.mark.slow_cases("on_train_begin", "step 3")
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_hook_that_mixes_samples_is_refused(tmp_path, moment):
    with pytest.raises(ValueError, match=r"cannot take packed batches: its \w+ carries information"):
        errors(tmp_path, lambda: gemma(False), {moment: [mix_tokens]})


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("seed", range(24))
def test_random_changes_at_random_moments(tmp_path, seed):
    rng = random.Random(seed)
    objective, lora, stream = ("sft", "dpo")[seed % 2], rng.random() < 0.5, rng.random() < 0.4
    named = [(rng.choice(MOMENTS), name) for name in rng.sample(sorted(CHANGES), 3)]
    plan = {moment: [CHANGES[name] for when, name in named if when == moment] for moment in MOMENTS}
    mixes = any("mixes" in name for _, name in named)
    # A stream's groups are scored as they come, by a reference that only restores weights.
    alters = any(when == "step 2" and "frozen" not in name for when, name in named) and stream and objective == "dpo"
    try:
        found = errors(tmp_path, lambda: gemma(lora), plan, objective, stream)
    except ValueError as error:
        found = str(error)
    if isinstance(found, str):
        assert (mixes and "cannot take packed batches" in found) or (alters and "as ref_model" in found), (named, found)
    else:
        assert max(found) < 2e-5, named


def test_a_replaced_mixer_is_isolated(tmp_path):
    def replace(model):
        holder = next(each for each in model.model.layers if hasattr(each, "conv"))
        fresh = type(holder.conv)(model.config, holder.conv.layer_idx).to(holder.conv.conv.weight.dtype)
        fresh.load_state_dict(holder.conv.state_dict())
        holder.conv = fresh

    assert max(errors(tmp_path, lambda: family_model("lfm2"), {"evaluated": [replace]})) < 1e-5

    model, batch = enable_packing(family_model("lfm2")), PackedCollator()([ROWS])
    replace(model)
    logits = model(**batch).logits[0, -len(ROWS[-1]["input_ids"]) :]
    alone = copy.deepcopy(model)(input_ids=torch.tensor([ROWS[-1]["input_ids"]])).logits[0]
    torch.testing.assert_close(logits, alone, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["a hook on the head", "another soft-cap", "another epsilon"])
def test_a_change_inside_compute_loss_is_followed(tmp_path, name):
    class Changing(AxolotlTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            CHANGES[name](model)
            return super().compute_loss(model, inputs, **kwargs)

    twin = Twin(lambda: gemma(False), {}, "sft")
    CHANGES[name](twin.twin)
    make_trainer(tmp_path, twin.model, ROWS, Changing, {"callbacks": [twin]}, **PACKED).train()
    assert twin.errors[0] < 1e-5


@pytest.fixture
def probes(monkeypatch):
    calls, original = [], forward.probe
    monkeypatch.setattr(forward, "probe", lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_an_ordinary_run_probes_once(tmp_path, probes, objective):
    class Counting(AxolotlTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            with model.disable_adapter(), layer(model).register_forward_hook(lambda *_: None), torch.no_grad():
                self.token_logprobs(model, inputs)
            layer(model).self_attn.temperature += 1
            return super().compute_loss(model, inputs, **kwargs)

    model, rows = with_lora(tiny_model(attention_dropout=0.1), lora_dropout=0.1), PAIRS if objective == "dpo" else ROWS
    layer(model).self_attn.temperature = 1.0
    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "max_steps": 3, "bf16": True}
    options |= {"activation_checkpointing": True, "neftune_noise_alpha": 1.0, "objective": objective}
    make_trainer(tmp_path, model, rows, Counting, {"eval_dataset": rows}, **PACKED, **options).train()
    assert len(probes) == 1


def with_a_hook_on_one_rank(folder, name):
    def losses(hooked):
        with engine(name) as options:
            trainer = make_trainer(folder, tiny_model(), ROWS * 8, max_steps=3, **PACKED, **options)
            if hooked and trainer.args.process_index == 0:
                trainer.add_callback(At(2, lambda: layer(trainer.model).register_forward_hook(lambda *_: None)))
            trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert losses(True) == losses(False)


@pytest.mark.slow_except("fsdp2")
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_ranks_that_share_the_weights_probe_together(tmp_path, name):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    fork(with_a_hook_on_one_rank, tmp_path, name, ranks=2)
