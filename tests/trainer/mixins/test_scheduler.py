import inspect

import pytest
import torch
from transformers import Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from axo_core import SchedulerMixin, SchedulerOptions
from tests.optim.test_schedules import LISTED
from tests.optim.trainers import HOSTS, Arguments, build, logged, weights
from tests.tiny import tiny_model

RUN = {"max_steps": 10, "warmup_steps": 4}


def scaled(name, rate):
    return pytest.approx([rate * value for value in LISTED[name][1][:10]], abs=rate * 1e-6)


@pytest.mark.parametrize("host", HOSTS)
def test_alone_on_each_trainer(tmp_path, host):
    trainer = build(tmp_path, SchedulerMixin, SchedulerOptions, host, **RUN, **LISTED["rex"][0])
    trainer.train()
    assert logged(trainer, "learning_rate") == scaled("rex", 0.01)
    assert not torch.equal(trainer.model.lm_head.weight, tiny_model().lm_head.weight)


@pytest.mark.parametrize("name", LISTED)
def test_each_group_keeps_its_rate_through_a_resume_and_a_second_run(tmp_path, name):
    options = RUN | LISTED[name][0] | {"embedding_lr": 0.002}
    whole = build(tmp_path, **options, save_strategy="steps", save_steps=6)
    whole.train()
    resumed = build(tmp_path, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), atol=0, rtol=0)
    whole.train()
    for trainer in (resumed, whole):
        assert logged(trainer, "learning_rate") == scaled(name, 0.01)
        assert logged(trainer, "learning_rate/embeddings") == scaled(name, 0.002)


def test_a_second_run_of_another_length_gets_its_own_schedule(tmp_path):
    trainer = build(tmp_path, max_steps=3, warmup_steps=0.4, **LISTED["floor"][0])
    trainer.train()
    trainer.args.max_steps = 10
    trainer.train()
    assert logged(trainer, "learning_rate") == scaled("floor", 0.01)


def test_a_given_optimizer_is_scheduled_but_a_given_scheduler_is_refused(tmp_path):
    model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    options = RUN | LISTED["one_cycle"][0] | {"model": model}
    trainer = build(tmp_path, trainer_kwargs={"optimizers": (optimizer, None)}, **options)
    trainer.train()
    assert logged(trainer, "learning_rate") == scaled("one_cycle", 0.5)
    with pytest.raises(ValueError, match="alternate_lr_scheduler_type would have no effect on the scheduler"):
        build(tmp_path, trainer_kwargs={"optimizers": (optimizer, trainer.lr_scheduler)}, **options)


def test_a_layer_wise_optimizer_is_refused(tmp_path):
    given = {"optimizer_cls_and_kwargs": (LayerWiseDummyOptimizer, {"optimizer_dict": {}})}
    with pytest.raises(ValueError, match="no effect on a layer-wise optimizer"):
        build(tmp_path, trainer_kwargs=given, **LISTED["rex"][0]).train()


def test_options_are_checked_when_the_arguments_are_made(tmp_path):
    with pytest.raises(ValueError, match="cosine_min_lr_ratio has no effect with lr_scheduler_type='linear'"):
        Arguments(str(tmp_path), cosine_min_lr_ratio=0.1)


def test_upstream_hooks():
    assert list(inspect.signature(Trainer.create_scheduler).parameters) == ["self", "num_training_steps", "optimizer"]
    assert "if self._created_lr_scheduler:" in inspect.getsource(Trainer)
