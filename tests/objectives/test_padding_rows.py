"""A teacher or a reference may pad the same tokenizer's vocabulary to another size. Another tokenizer is refused."""

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests import reference
from tests.objectives import formulas
from tests.parallel.steps import step_error
from tests.tiny import VOCAB, pair_rows, tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer

ROWS = token_rows([21, 3, 9, 7])
PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1)])
PACKED = {"sample_packing": True, "max_seq_length": 32}
SIZES = pytest.mark.parametrize(("ours", "theirs"), [(VOCAB, 272), (272, VOCAB)], ids=["wider", "narrower"])


def over_shared_tokens(student, teacher, divergence, alpha=0.7, temperature=2.0):
    """The cross-entropy is over all of the student's rows, and the divergence over those that both have."""
    losses = []
    for row in ROWS:
        ids, kept = torch.tensor(row["input_ids"]), reference.trained(row["labels"])
        ours, theirs = (model(input_ids=ids[None]).logits[0, :-1][kept] for model in (student, teacher))
        q, p = ((logits[:, :VOCAB] / temperature).softmax(1) for logits in (ours, theirs))
        a, b = (p, q) if divergence == "forward_kl" else (q, p)
        nll = -ours.log_softmax(1).gather(1, ids[1:][kept, None])[:, 0]
        losses.append((1 - alpha) * nll + alpha * temperature**2 * (a * (a / b).log()).sum(1))
    return torch.cat(losses).mean()


@SIZES
@pytest.mark.parametrize(
    ("divergence", "family", "layout"),
    [
        ("forward_kl", "gemma2", PACKED),
        ("reverse_kl", "phi", PACKED),  # its head has a bias
        ("reverse_kl", "llama", {"per_device_train_batch_size": 2, "fused_loss": False}),
    ],
)
def test_a_teacher_is_distilled_over_the_shared_tokens(tmp_path, ours, theirs, divergence, family, layout):
    student, teacher = tiny_model(family, vocab_size=ours), tiny_model(family, seed=1, vocab_size=theirs)
    wide = reference.reference_copy(teacher).requires_grad_(False)
    options = {"distill_alpha": 0.7, "distill_temperature": 2.0, "distill_divergence": divergence, **layout}

    def loss(alone):
        return over_shared_tokens(alone, wide, divergence)

    parts = {"teacher_model": teacher}
    assert step_error(tmp_path, student, ROWS, loss, "ddp", parts, objective="distill", **options) < 1e-5


@SIZES
def test_a_reference_gives_its_own_log_probabilities(tmp_path, ours, theirs):
    other = tiny_model(seed=1, vocab_size=theirs)
    wide = reference.reference_copy(other).requires_grad_(False)

    def loss(alone):
        return formulas.dpo(alone, wide, PAIRS)

    model = tiny_model(vocab_size=ours)
    assert step_error(tmp_path, model, PAIRS, loss, "ddp", {"ref_model": other}, objective="dpo", **PACKED) < 1e-5


def distiller(folder, student, teacher, rows=ROWS):
    return make_trainer(folder, student, rows, trainer_options={"teacher_model": teacher}, objective="distill")


def test_a_token_that_only_the_student_has_is_named(tmp_path):
    rows = [*ROWS, {"input_ids": [5, 270, 6], "labels": [5, 270, 6]}]
    with pytest.raises(ValueError, match=r"Sample 4 .* 270, but teacher_model has only"):
        distiller(tmp_path, tiny_model(vocab_size=272), tiny_model(seed=1), rows).train()


@pytest.mark.parametrize(
    "other",
    [{"vocab_size": 300}, {"vocab_size": 1024}, {"vocab_size": 272, "bos_token_id": 7, "eos_token_id": 8}],
    ids=["not a padding", "far more", "other special tokens"],
)
def test_without_tokenizers_only_what_looks_like_padding_is_accepted(tmp_path, other):
    with pytest.raises(ValueError, match=f"teacher_model has a vocabulary of {other['vocab_size']:,}"):
        distiller(tmp_path, tiny_model(), tiny_model(seed=1, **other))


def saved(folder, tokenizer, **config):
    tiny_model(**config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def test_the_tokenizers_beside_the_weights_decide(tmp_path):
    student = saved(tmp_path / "student", tiny_tokenizer())
    distiller(tmp_path, student, saved(tmp_path / "same", tiny_tokenizer(), vocab_size=300)).train()
    ids = tiny_tokenizer().get_vocab()
    ids["a"], ids["b"] = ids["b"], ids["a"]
    swapped = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(ids, [])))
    with pytest.raises(ValueError, match=r"teacher_model has another vocabulary .* 2 tokens .* 'a'"):
        distiller(tmp_path, student, saved(tmp_path / "other", swapped))
