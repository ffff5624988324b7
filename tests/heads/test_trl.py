"""The losses and metrics are TRL's, where one of its micro-batches holds the whole dataset in order."""

import pytest
from datasets import Dataset

from axo_core import prepare_dataset
from tests.heads import cases
from tests.heads.cases import ENDS_WITH_EOS
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import QUIET, make_trainer

trl = pytest.importorskip("trl")
SETTINGS = {**QUIET, "bf16": False, "activation_checkpointing": False, "max_steps": 1, "per_device_train_batch_size": 8}


def first_log(trainer, keys):
    trainer.train()
    return {key: trainer.state.log_history[0][key] for key in ("loss", *keys)}


@pytest.mark.parametrize(
    ("template", "pad_token"),
    [(ENDS_WITH_EOS, "<|pad|>"), (ENDS_WITH_EOS, "<|im_end|>"), (cases.NO_STOP, "<|pad|>"), (None, "<|pad|>")],
    ids=["turns", "pad is eos", "no stop token", "bare text"],
)
def test_reward_modelling_from_the_same_records(tmp_path, template, pad_token):
    """TRL adds the EOS token to bare text that lacks it, and we add nothing, so here the text has it."""
    tokenizer = tiny_tokenizer(template)
    tokenizer.pad_token = pad_token

    def turn(role, text):
        return [{"role": role, "content": text}]

    sides = [(f"What is {n} + {n}?", "It is " * n + str(2 * n), "No" + "!" * (6 - n)) for n in range(6)]
    records = [
        {"prompt": turn("user", p), "chosen": turn("assistant", c), "rejected": turn("assistant", r), "margin": n / 5}
        for n, (p, c, r) in enumerate(sides)
    ]
    if template is None:
        records = [{"chosen": f"{p} {c}<|im_end|>", "rejected": f"{p} {r}<|im_end|>"} for p, c, r in sides]
    keys, centering = ("accuracy", "margin", "min_reward", "mean_reward", "max_reward"), 0.1
    args = trl.RewardConfig(str(tmp_path), center_rewards_coefficient=centering, **SETTINGS)
    theirs = trl.RewardTrainer(cases.classifier(), args, None, Dataset.from_list(records), processing_class=tokenizer)
    options = {"objective": "reward", "center_rewards_coefficient": centering, "gradient_accumulation_steps": 8}
    rows, parts = prepare_dataset(records, tokenizer), {"processing_class": tokenizer}
    ours = make_trainer(tmp_path, cases.classifier(), rows, trainer_options=parts, **options)
    assert first_log(ours, keys) == pytest.approx(first_log(theirs, keys), rel=1e-4, abs=1e-5)


def test_kto_from_the_same_tokens(tmp_path):
    class OnTokens(trl.KTOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    rows = cases.COMPLETIONS
    data = [
        {"prompt_ids": row["prompt_ids"], "completion_ids": row["response_ids"][0], "label": bool(row["scores"][0])}
        | {"KL_completion_ids": rows[at - 1]["response_ids"][0]}
        for at, row in enumerate(rows)
    ]
    keys = ("kl", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected")
    args = trl.KTOConfig(str(tmp_path), **{key.removeprefix("kto_"): x for key, x in cases.KTO.items()}, **SETTINGS)
    theirs = OnTokens(
        tiny_model(),
        cases.worse_model(),
        args,
        train_dataset=Dataset.from_list(data),
        processing_class=tiny_tokenizer(),
    )
    options = {"objective": "kto", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, **cases.KTO}
    ours = make_trainer(tmp_path, tiny_model(), rows, trainer_options={"ref_model": cases.worse_model()}, **options)
    expected = first_log(theirs, keys)
    assert expected["kl"] > 0.1
    assert first_log(ours, keys) == pytest.approx(expected, rel=1e-4, abs=1e-5)
