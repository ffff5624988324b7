from dataclasses import FrozenInstanceError

import pytest

from axo_core.model.capabilities import probe
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer, with_lora


def test_each_no_carries_its_reason():
    able = probe(with_lora(tiny_model(), target_modules=["lm_head"], use_dora=True), packed=True, fused=True)
    assert all([able.isolates_samples, able.shares_prefixes, able.splits_between_ranks, able.plain_loss])
    assert not able.fused_head
    assert "not a plain Linear" in able.fused_head.reason
    with pytest.raises(FrozenInstanceError):
        able.fused_head = able.plain_loss


def test_a_run_probes_its_model_once(tmp_path):
    model, passes = tiny_model(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    rows = token_rows([9] * 3)
    trainer = make_trainer(tmp_path, model, rows, sample_packing=True, max_seq_length=9, per_device_eval_batch_size=3)
    passes.clear()
    trainer.train()
    trainer.evaluate(rows)
    assert len(passes) == 3 + 1


def test_a_padded_run_leaves_the_model_alone(tmp_path):
    model = tiny_model()
    make_trainer(tmp_path, model, token_rows([9] * 3), padding_free=False).train()
    assert not any(name.startswith("_axo") for module in model.modules() for name in vars(module))
