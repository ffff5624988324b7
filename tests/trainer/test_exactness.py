"""`check_exactness` passes right losses, names planted faults, and leaves no trace."""

import runpy

import pytest
import torch
from datasets import Dataset

from axo_core import AxolotlTrainer, main
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import At, axolotl_trainer, train
from tests.cli.conftest import base, chat, files_of, flags  # noqa: F401
from tests.paths import ROOT
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer, with_lora

ROWS = token_rows([14, 3, 9, 20, 4, 7, 11, 5, 17, 26])
PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (8, 4, 6)])
PACKED = {"sample_packing": True, "max_seq_length": 32}
PRECISIONS = pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16"])


class Faulty(AxolotlTrainer):
    fault = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logprobs, trained = self.token_logprobs(model, inputs), inputs["shift_labels"] != -100
        loss = -logprobs.sum() / num_items_in_batch
        match self.fault:
            case "mean of means":
                return -logprobs.sum() / trained.sum() / self.current_gradient_accumulation_steps
            case "division by the accumulation steps":
                return loss / self.args.gradient_accumulation_steps
            case "factor for ranks":
                return loss * self.accelerator.num_processes
            case "mixes neighbouring samples":
                return (logprobs - logprobs.roll(3, 1)).square().sum() / num_items_in_batch
            case "summed on one rank":
                sums = logprobs.new_zeros(64).index_add(0, inputs["sample_ids"].flatten() + 1, logprobs.flatten())
                return sums.square().sum() / num_items_in_batch
            case "draws random numbers":
                return (torch.rand_like(logprobs) * logprobs).sum() / num_items_in_batch
        return loss


def causes(folder, fault, **options):
    trainer = make_trainer(folder, tiny_model(attention_dropout=0.2), ROWS, Faulty, **options)
    trainer.fault = fault
    return {each.name: each.cause for each in trainer.check_exactness().comparisons}


@pytest.mark.slow_except("*-float32", "sft-bf16", "moe-bf16", "dpo-bf16")
@PRECISIONS
@pytest.mark.parametrize(
    "objective", ["sft", "default", "padded", "trees", "lora", "moe", "orpo", "dpo", "simpo", "distill", "focal"]
)
def test_what_is_built_in_passes_with_dropout(tmp_path, objective, bf16):
    model, rows, options = tiny_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.2), ROWS, dict(PACKED)
    match objective:
        case "default":
            options = {}
        case "padded":
            options = {"padding_free": False}
        case "trees":
            options["tree_packing"] = True
        case "lora":
            model = with_lora(tiny_model(), lora_dropout=0.3)
        case "moe":
            model = tiny_model("mixtral", num_local_experts=4, output_router_logits=True, router_jitter_noise=0.1)
        case "orpo":
            rows, options = PAIRS, {"orpo_alpha": 0.5}
        case "dpo" | "simpo":
            rows, options = PAIRS, {"objective": objective, "disable_dropout": False}
        case "distill":
            options |= {"objective": "distill", "trainer_options": {"teacher_model": tiny_model(seed=1)}}
        case "focal":
            script = runpy.run_path(str(ROOT / "examples" / "focal_loss.py"))
            options["cls"] = script["FocalTrainer"]
    trainer = make_trainer(tmp_path, model, rows, bf16=bf16, **options)
    trainer.args.focal_gamma = 2.0
    report = trainer.check_exactness()
    assert report.passed, report
    assert len(report.comparisons) == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow_except("*-packed-bf16", "*-padded-float32")
@PRECISIONS
@pytest.mark.parametrize("layout", [PACKED, {}], ids=["packed", "padded"])
@pytest.mark.parametrize(
    "fault",
    ["mean of means", "division by the accumulation steps", "mixes neighbouring samples", "draws random numbers"],
)
def test_a_fault_in_one_process_is_named(tmp_path, fault, layout, bf16):
    assert fault in next(filter(None, causes(tmp_path, fault, bf16=bf16, **layout).values()))


def causes_on_ranks(folder):
    faults = (None, "factor for ranks", "summed on one rank")
    split = {"sequence_parallel_degree": 2, **PACKED}
    found = {(fault, bf16): causes(folder, fault, bf16=bf16, **split) for fault in faults for bf16 in (False, True)}
    dpo = make_trainer(folder, tiny_model(), PAIRS, objective="dpo", sequence_parallel_degree=2)
    return found, dpo.check_exactness().passed, causes(folder, "factor for ranks")


def test_a_fault_on_two_ranks_is_named(tmp_path):
    for found, dpo_passes, padded in fork(causes_on_ranks, tmp_path, ranks=2):
        assert dpo_passes
        assert "remove `loss *= num_processes`" in padded["2 ranks against one"]
        for bf16 in (False, True):
            assert list(found[None, bf16].values()) == [None] * 4
            assert "factor for ranks" in found["factor for ranks", bf16]["2 ranks against one"]
            *others, split = found["summed on one rank", bf16].values()
            assert others == [None] * 3
            assert "summed on one rank" in split
            assert "self.sample_sums(values, inputs)" in split


@pytest.mark.slow_except("before-options1", "during-options0", "during-options2")
@pytest.mark.parametrize("options", [{}, {"sample_packing": False}, {"objective": "dpo", "max_seq_length": 32}])
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_run_with_a_check_is_the_run_without(tmp_path, options, when):
    def run(name, checks):
        trainer = axolotl_trainer(
            tmp_path / name, PAIRS if "objective" in options else ROWS[1:3] + ROWS[4:8], **options
        )
        if checks and when == "before":
            trainer.check_exactness()
        elif checks:
            trainer.add_callback(At(2, trainer.check_exactness))
        return (
            train(trainer),
            [log.get("perplexity") for log in trainer.state.log_history],
            torch.get_rng_state().tolist(),
        )

    assert run("checked", True) == run("plain", False)


def test_a_stream_is_checked_too(tmp_path):
    stream = Dataset.from_list(ROWS).to_iterable_dataset()
    assert make_trainer(tmp_path, tiny_model(), stream, max_steps=1, **PACKED).check_exactness().passed


def test_too_little_to_compare(tmp_path):
    with pytest.raises(ValueError, match="2 or more samples, but has 1"):
        make_trainer(tmp_path, tiny_model(), ROWS[:1]).check_exactness()
    with pytest.raises(ValueError, match="no finite gradient other than 0"):
        make_trainer(tmp_path, tiny_model(), [{**row, "labels": [-100] * 3} for row in ROWS[1:2] * 3]).check_exactness()


class Halved(Faulty):
    fault = "division by the accumulation steps"


def test_the_flag(flags, tmp_path, capsys):  # noqa: F811
    assert main(argv=flags(tmp_path, "--check_exactness")).state.global_step == 0
    with pytest.raises(SystemExit) as stop:
        main(Halved, argv=flags(tmp_path, "--check_exactness"))
    assert stop.value.code == 1
    assert "Likely cause: a division by the accumulation steps" in capsys.readouterr().out
    assert files_of(tmp_path) == {}
