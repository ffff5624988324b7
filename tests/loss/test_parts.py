"""The ranks, a source, the loss engine and its providers, with no Trainer."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.utils.data import SequentialSampler

from axo_core import MultipackBatchSampler, PackedCollator
from axo_core.batch.batch import MicroBatch
from axo_core.batch.sources import LoaderPlan, PackedSource, StreamSource
from axo_core.batch.stream import StreamSettings
from axo_core.loss.engine import LossEngine
from axo_core.loss.prescoring import Prescoring, ScoringSet
from axo_core.loss.providers import Teacher
from axo_core.loss.reference import Reference
from axo_core.loss.runner import Demands, Runner
from axo_core.objectives.distill import Distill
from axo_core.objectives.dpo import Dpo
from axo_core.objectives.sft import Sft
from axo_core.parallel.ranks import Ranks
from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import numbered
from tests.objectives import formulas
from tests.tiny import pair_rows, tiny_model, token_rows

ROWS, PAIRS = token_rows([9, 14, 5, 11, 7]), pair_rows([(5, 7, 3), (1, 2, 9), (8, 4, 6)])


def test_replicas_are_consecutive_ranks():
    places = [Ranks(rank, 8, sequence_degree=2, tensor_degree=2) for rank in range(8)]
    assert [ranks.dp_rank for ranks in places] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert {ranks.dp_size for ranks in places} == {2}


@pytest.mark.parametrize("kind", ["batches of two", "packed", "stream"])
def test_a_source_deals_each_sample_to_one_replica(kind):
    lengths = [5, 9, 3, 12, 7, 4, 11]
    rows = numbered(lengths)

    def source(rank):
        if kind == "stream":
            return StreamSource(rows, StreamSettings(12, 16, replicas=2, replica=rank))
        packer = MultipackBatchSampler(None, lengths=lengths, batch_max_len=16, batch_size=1)
        return PackedSource(rows, packer if kind == "packed" else SequentialSampler(rows))

    first, second = (list(source(rank).loader(LoaderPlan(PackedCollator(), 2, Ranks(rank, 2)))) for rank in (0, 1))
    tokens = torch.cat([batch.input_ids[batch["sample_ids"] >= 0] for batch in first + second])
    assert len(first) == len(second)
    assert tokens.bincount()[3:].tolist() == lengths


def step(engine, batches):
    items = engine.count(map(engine.objective.count, batches))
    for batch in engine.prepare(batches):
        engine.loss(engine.runner.model, MicroBatch(batch, items))[0].backward()
    return {name: weight.grad for name, weight in engine.runner.model.named_parameters()}


def expected(loss_of, *models):
    alone = [reference.reference_copy(model) for model in models]
    return reference.gradients(alone[0], loss_of(*alone))


def engine_for(model, objective, providers=(), **settings):
    return LossEngine(Runner(model, objective, Demands(packed=True), **settings), providers)


def in_two(rows):
    return [PackedCollator(orpo_nll_on_prompt=False)(part) for part in (rows[:1], rows[1:])]


def test_the_engine_gives_the_gradient_of_the_whole_step():
    wanted = expected(partial(reference.token_loss, rows=ROWS), tiny_model())
    assert reference.relative_error(step(engine_for(tiny_model(), Sft()), in_two(ROWS)), wanted) < 1e-5


def test_a_teacher_provides_its_head():
    wanted = expected(partial(formulas.distill, rows=ROWS), tiny_model(), tiny_model(seed=1))
    engine = engine_for(tiny_model(), Distill(), [Teacher(tiny_model(seed=1))])
    assert reference.relative_error(step(engine, in_two(ROWS)), wanted) < 1e-5


def test_a_reference_provides_the_scores_of_the_starting_model(tmp_path):
    PartialState(cpu=True)
    model, provider = tiny_model(), Reference()
    start, engine = copy.deepcopy(model), engine_for(model, Dpo(), [provider])
    provider.identify(engine.runner)
    provider.prepare(engine.runner, Prescoring([ScoringSet(PAIRS, PackedCollator())], folder=tmp_path))
    provider.before_epoch(engine.runner)
    model.load_state_dict(tiny_model(seed=1).state_dict())
    wanted = expected(partial(formulas.dpo, rows=PAIRS), tiny_model(seed=1), start)
    assert reference.relative_error(step(engine, in_two(PAIRS)), wanted) < 1e-5


def error_on_ranks(degree):
    PartialState(cpu=True)
    ranks = Ranks(dist.get_rank(), 2, sequence_degree=degree)
    assert ranks.gather([ranks.rank]) == [0, 1]
    assert [ranks.any(flag) for flag in (False, ranks.rank == 1, False)] == [False, True, False]
    batches = in_two(ROWS)[ranks.dp_rank :: ranks.dp_size]
    found = step(engine_for(tiny_model(), Sft(), ranks=ranks), batches)
    for gradient in found.values():
        dist.all_reduce(gradient)
    return reference.relative_error(found, expected(partial(reference.token_loss, rows=ROWS), tiny_model()))


def errors_on_ranks():
    return [error_on_ranks(degree) for degree in (1, 2)]


def test_two_ranks_hold_other_samples_or_share_their_rows():
    assert max(fork(errors_on_ranks, ranks=2)[0]) < 1e-5
