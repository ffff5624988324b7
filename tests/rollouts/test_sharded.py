"""Two ranks generate from a sharded model, although they finish at different times."""

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

from axo_core import generate
from tests.checkpoint.jobs import fork
from tests.parallel.engines import engine, in_use
from tests.rollouts.full_pass import PROMPTS, STOPS, token_ids_of
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer

MODELS = {"dense": tiny_model, "hybrid": lambda: tiny_model("lfm2", layer_types=["conv", "full_attention"])}
# Each rank's prompts in each call. They finish at different times, need different numbers of batches, or have none.
SHARES = [(PROMPTS[:4], PROMPTS[4:]), ([], PROMPTS[:1])]


def sampled(model, rank):
    options = {"num_generations": 2, "max_new_tokens": 12, "stop_token_ids": STOPS, "max_cached_tokens": 70}
    return [token_ids_of(generate(model, share[rank], **options)) for share in SHARES]


class Sampling(TrainerCallback):
    def __init__(self):
        self.found, self.errors = None, []

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.found = sampled(model, dist.get_rank())
        for options in ({"prompts": [[5] * dist.get_rank()]}, {"prompts": [], "max_new_tokens": 1 + dist.get_rank()}):
            try:
                generate(model, **options)
            except ValueError as error:
                self.errors.append(str(error))

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        generate(model, PROMPTS[:1], 1, 2)


def train_with_and_without_sampling(folder, name):
    results = {}
    for kind, build in MODELS.items():
        losses, sampling = [], Sampling()
        for callbacks in ([sampling], []):
            with engine(name) as options:
                parts = {"trainer_options": {"callbacks": callbacks}, "learning_rate": 0.01}
                trainer = make_trainer(folder, build(), token_rows([7, 9, 5, 8]), **parts, **options)
                losses.append(trainer.train().training_loss)
                assert in_use(trainer) == name
        results[kind] = sampling.found, sampling.errors, losses
    return results


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_each_rank_gets_the_completions_of_a_whole_model(tmp_path, name):
    for rank, results in enumerate(fork(train_with_and_without_sampling, tmp_path, name, ranks=2)):
        for kind, (found, errors, losses) in results.items():
            assert found == sampled(MODELS[kind](), rank)
            assert [error[:17] for error in errors] == ["prompt 0 is empty", "The ranks of a sh"]
            assert losses[0] == losses[1]
