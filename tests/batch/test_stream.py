import json
import random
from dataclasses import replace
from itertools import count, islice

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset

from axo_core.batch.collator import PackedCollator
from axo_core.batch.stream import PackedStream, StreamSettings

SMALL = StreamSettings(max_seq_length=16, capacity=16, buffer_size=8)


def numbered(samples, seed=0):
    """Each row's tokens are all its own number."""
    rng = random.Random(seed)
    return [{"input_ids": [number] * rng.randint(2, 12)} for number in range(samples)]


def numbers(batches):
    return [row["input_ids"][0] for batch in batches for group in batch for row in group]


def replicas_of(rows, settings, state=None):
    streams = [PackedStream(rows, replace(settings, replica=replica)) for replica in range(settings.replicas)]
    for stream in streams if state else ():
        stream.seek(state)
    return streams


def any_settings(rng):
    options = {"replicas": rng.randint(1, 4), "bins": rng.randint(1, 3), "capacity": rng.choice([16, 40])}
    return replace(SMALL, sequential=rng.random() < 0.3, buffer_size=rng.choice([None, 3, 8]), **options)


@pytest.mark.parametrize("seed", range(25))
def test_replicas_end_together_and_any_others_resume_with_exactly_the_unseen_samples(seed):
    rng = random.Random(seed)
    rows, settings = numbered(rng.randint(1, 90), seed), any_settings(rng)
    streams = replicas_of(rows, settings)
    whole = [list(stream) for stream in streams]
    assert {len(batches) for batches in whole} == {streams[0].count()}
    assert sorted(number for batches in whole for number in numbers(batches)) == list(range(len(rows)))
    last = [numbers(batches[-1:]) for batches in whole]
    assert all(last) or max(map(len, last)) == 1

    done = rng.randint(0, len(whole[0]))
    state = json.loads(json.dumps(streams[-1].state_after(done)))
    assert [list(stream) for stream in replicas_of(rows, settings, state)] == [batches[done:] for batches in whole]
    rest = [number for stream in replicas_of(rows, any_settings(rng), state) for number in numbers(stream)]
    assert sorted(rest) == sorted(number for batches in whole for number in numbers(batches[done:]))


class Shuffled(IterableDataset):
    """Knows nothing of workers, and shuffles with the global generators."""

    def __iter__(self):
        rows = numbered(100)
        random.shuffle(rows)
        return (rows[index] for index in torch.randperm(len(rows)))


def sharded():
    return datasets.Dataset.from_list(numbered(200)).to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=16)


@pytest.mark.parametrize(("make", "samples"), [(Shuffled, 100), (sharded, 200)])
def test_workers_give_no_sample_twice_and_another_number_of_them_resumes(make, samples):
    stream = PackedStream(make(), replace(SMALL, workers=2))
    whole = list(stream)
    assert sorted(numbers(whole)) == list(range(samples))
    [resumed] = replicas_of(make(), SMALL, stream.state_after(7))
    assert list(resumed) == whole[7:]


@pytest.mark.parametrize("make", [Shuffled, sharded])
def test_the_order_follows_the_epoch_and_leaves_the_global_generators_alone(make):
    stream, orders = PackedStream(make(), SMALL), []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        random.random()
        before = random.getstate(), torch.get_rng_state().tolist()
        orders.append(numbers(stream))
        assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert orders[0] == orders[2] != orders[1]


def test_an_endless_stream_is_read_only_a_little_ahead():
    counter = count()
    assert len(list(islice(PackedStream(({"input_ids": [n] * 8} for n in counter), SMALL), 100))) == 100
    assert next(counter) <= 200 + 8 + 64


@pytest.mark.parametrize("change", [lambda rows: rows[2]["input_ids"].append(2), lambda rows: rows.clear()])
def test_a_changed_stream_is_refused(change):
    rows = numbered(30)
    stream = PackedStream(rows, SMALL)
    list(stream)
    change(rows)
    with pytest.raises(ValueError, match=r"not those that the checkpoint.*ignore_data_skip"):
        list(replicas_of(rows, SMALL, stream.state_after(3))[0])


@pytest.mark.parametrize(
    ("strategy", "lengths", "said"),
    [("drop", [3], "20 tokens lost"), ("truncate", [3, 16], "4 tokens lost"), ("split", [3, 4, 16], "so split")],
)
def test_the_excess_length_strategy_is_applied_and_reported(capsys, strategy, lengths, said):
    stream = PackedStream([{"input_ids": [5] * 3}, {"input_ids": [6] * 20}], replace(SMALL, strategy=strategy))
    assert sorted(len(row["input_ids"]) for batch in stream for row in batch[0]) == lengths
    assert capsys.readouterr().err.count(said) == 1


@pytest.mark.parametrize("samples", [2, 6])
def test_rows_that_arrive_packed_keep_their_boundaries_even_when_over_the_limit(samples):
    row = {"input_ids": list(range(5 * samples)), "position_ids": [0, 1, 2, 3, 4] * samples}
    batches = [PackedCollator()(bins) for bins in PackedStream([row], SMALL)]
    assert torch.cat([batch["position_ids"][0] for batch in batches]).tolist() == row["position_ids"]
    targets = torch.cat([batch["shift_labels"][0] for batch in batches]).tolist()
    assert targets == [-100 if token % 5 == 4 else token + 1 for token in row["input_ids"]]


def test_drop_last_leaves_out_only_a_step_that_lacks_bins():
    rows = [{"input_ids": [number] * 16} for number in range(5)]
    assert [numbers(s) for s in replicas_of(rows, replace(SMALL, replicas=2, drop_last=True))] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "a"}], {}, "row 0 of the stream has the columns text.*Tokenise"),
        ([{"input_ids": [1, None]}], {}, "not whole numbers"),
        (["a"], {}, "is not a mapping"),
        ([{"input_ids": [[1, 2]]}], {}, "holds a batch"),
        ([{"input_ids": [1] * 2}, {"input_ids": [1] * 20}], {"strategy": "raise"}, "^row 1 of the stream has 20 tok"),
        (({"input_ids": [1] * 20} for _ in count()), {}, "No row of the stream is left"),
        ([{"input_ids": []}], {}, "no tokens"),
        ([{"input_ids": [1, 2]}], {"drop_last": True, "bins": 2}, "drop_last leaves no batch"),
    ],
)
def test_bad_streams_get_a_message(rows, options, message):
    with pytest.raises(ValueError, match=message):
        list(PackedStream(rows, replace(SMALL, **options)))


def test_the_padding_of_a_packed_row_is_not_taken_for_samples():
    row = {"input_ids": [5, 6, 7, 8, 0, 0], "position_ids": [0, 1, 0, 1, 0, 0], "attention_mask": [1, 1, 1, 1, 0, 0]}
    (bins,) = PackedStream([row], StreamSettings(max_seq_length=4, capacity=4))
    assert PackedCollator()(bins)["shift_labels"].tolist() == [[6, -100, 8, -100]]
