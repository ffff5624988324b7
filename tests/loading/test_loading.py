import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from axo_core.cli.entry import run
from axo_core.loading.lora_targets import describe_training
from axo_core.loading.model import load_model, load_model_config, weight_dtype
from axo_core.loading.options import ModelOptions
from axo_core.loading.tokenizer import load_tokenizer
from tests.cli.conftest import save_model
from tests.tiny import VOCAB, tiny_model

NEW = [f"<new{n}>" for n in range(7)]  # the tiny model has five spare rows


def load(base, bf16=False, **settings):
    options = ModelOptions(str(base), **settings)
    config = load_model_config(options)
    tokenizer, tokens = load_tokenizer(options)
    return load_model(options, config, TrainingArguments(use_cpu=True, bf16=bf16), tokenizer, tokens), tokenizer


def trained_dtypes(model):
    return {p.dtype for p in model.parameters() if p.requires_grad}


def test_a_half_precision_checkpoint_is_trained_in_float32(tmp_path):
    save_model(tmp_path)
    tiny_model().bfloat16().save_pretrained(tmp_path)
    assert trained_dtypes(load(tmp_path)[0]) == {torch.float32}


@pytest.mark.parametrize(
    ("settings", "device", "mixed", "expected"),
    [
        ({}, "cuda", True, torch.float32),
        ({"use_peft": True}, "cuda", False, torch.bfloat16),
        ({"use_peft": True}, "cpu", False, torch.float32),
        ({"use_peft": True, "lora_modules_to_save": ["norm"]}, "cuda", False, torch.float32),
        ({"use_peft": True, "lora_modules_to_save": ["norm"]}, "cuda", True, torch.bfloat16),
    ],
)
def test_auto_keeps_half_precision_only_for_a_frozen_base_on_a_gpu(settings, device, mixed, expected):
    assert weight_dtype(ModelOptions("m", **settings), torch.bfloat16, device, mixed=mixed) == expected


@pytest.mark.parametrize(("mixed", "expected"), [(True, torch.float16), (False, torch.float32)])
def test_a_float16_base_is_kept_only_under_mixed_precision(mixed, expected):
    assert weight_dtype(ModelOptions("m", use_peft=True), torch.float16, "cuda", mixed=mixed) == expected


def test_half_precision_weights_never_lose_updates_silently(base, caplog):
    model, _ = load(base, dtype="bfloat16", use_peft=True, added_tokens=NEW)
    assert trained_dtypes(model) == {torch.float32}
    model, _ = load(base, bf16=True, dtype="bfloat16", use_peft=True, lora_modules_to_save=["lm_head"])
    assert trained_dtypes(model) == {torch.float32}
    assert "rounded away" not in caplog.text
    load(base, dtype="bfloat16")
    assert "rounded away" in caplog.text
    for settings in ({}, {"bf16": True}, {"use_peft": True}):
        with pytest.raises(ValueError, match="dtype is float16"):
            load(base, dtype="float16", **settings)


def test_lora_covers_all_linear_layers_unless_some_are_listed(base):
    def covered(**settings):
        names = (name for name, _ in load(base, use_peft=True, **settings)[0].named_modules())
        return {name.split(".")[-2] for name in names if name.endswith("lora_A")}

    assert covered() == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert covered(lora_target_modules=["q_proj"]) == {"q_proj"}
    with pytest.raises(ValueError, match=r"no module v_prj.*v_proj"):
        covered(lora_target_modules=["q_proj", "v_prj"])


def test_a_soft_capped_model_gets_eager_attention(tmp_path):
    assert load(save_model(tmp_path, "gemma2"))[0].config._attn_implementation == "eager"


def test_evaluation_does_not_cut_a_quantised_model_off_from_its_gradients(base, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model, _ = load(base, use_peft=True, load_in_4bit=True, lora_dropout=0)
    ids = torch.arange(3, 20)[None]

    def gradients():
        loss = model.train()(input_ids=ids, labels=ids).loss
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    before = gradients()
    with torch.no_grad():
        model.eval()(input_ids=ids)
    torch.testing.assert_close(gradients(), before)


@pytest.mark.parametrize("tokens", [None, NEW])
@pytest.mark.parametrize("ends", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_lora_on_tied_embeddings_survives_a_merge(tmp_path, ends, tokens):
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    model, tokenizer = load(base, use_peft=True, lora_target_modules=["q_proj", *ends], added_tokens=tokens)
    covered = {end for end in ("embed_tokens", "lm_head") for name in model.state_dict() if f"{end}.lora_" in name}
    assert covered == ({"embed_tokens", "lm_head"} if tokens else set(ends))  # a new token is both read and written
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert run(["merge", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0
    ids = torch.tensor([[3, 4, len(tokenizer) - 1, 5]])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, model.eval()(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"], ["lm_head"]])
def test_new_tokens_are_trained_under_lora_and_survive_a_merge(tmp_path, caplog, tied, whole):
    base = save_model(tmp_path / "base", tie_word_embeddings=tied)
    model, tokenizer = load(base, use_peft=True, added_tokens=NEW, eos_token="<end>", lora_modules_to_save=whole)
    ids = tokenizer("a" + "".join(NEW) + "<end>b", return_tensors="pt")["input_ids"]
    new = ids[0, 1:-1]
    assert len(new) == 8
    assert new.max() >= VOCAB

    def rows(model):
        return [layer.weight[new].detach() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]

    before = rows(model)
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01).step()
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert run(["merge", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0

    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, model.eval()(input_ids=ids).logits, atol=1e-5, rtol=1e-5)
    assert all((old - now).abs().amax(1).min() > 1e-3 for old, now in zip(before, rows(merged), strict=True))
    assert merged.config.tie_word_embeddings == tied
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").eos_token_id == new[-1]
    assert new[-1] in merged.generation_config.eos_token_id

    continued, _ = load(base, adapter_path=str(tmp_path / "adapter"), added_tokens=NEW)
    torch.testing.assert_close(continued.eval()(input_ids=ids).logits, model(input_ids=ids).logits)
    assert [p.requires_grad for p in continued.parameters()] == [p.requires_grad for p in model.parameters()]
    assert "Only one of" not in caplog.text


def test_files_that_are_no_whole_causal_model_are_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path / "no-tokenizer")
    with pytest.raises((ValueError, FileNotFoundError), match="tokenizer"):
        load(tmp_path / "no-tokenizer")
    tiny_model().model.save_pretrained(save_model(tmp_path / "no-head"))
    with pytest.raises(ValueError, match=r"lacks 1 .*lm_head"):
        load(tmp_path / "no-head")
    (save_model(tmp_path / "cut") / "model.safetensors").write_bytes(b"\1" * 20)
    with pytest.raises(ValueError, match="Cannot load the model"):
        load(tmp_path / "cut")


def test_a_quantised_model_is_said_to_have_as_many_weights(base):
    plain, quantised = (load(base, use_peft=True, load_in_4bit=is_quantised)[0] for is_quantised in (False, True))
    assert f"of {sum(weight.numel() for weight in plain.parameters()):,} weights" in describe_training(quantised)
