"""What `generate` must do on an accelerator, real or emulated. `place` moves a model there."""

import torch
from torch.overrides import TorchFunctionMode

from axo_core.parallel.ranks import Ranks
from axo_core.rollouts.decoding.token_choice import Sampling
from axo_core.rollouts.engines import OwnEngine, Request
from tests.rollouts.full_pass import PROMPTS, STOPS, decoder_of, sample, token_ids_of, tokens, worst_error
from tests.tiny import tiny_model
from tests.training import with_lora


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for an accelerator."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += function.__name__ in reads
        return function(*args, **(kwargs or {}))


def generates_as_on_the_cpu(place, family="llama", **config):
    whole, placed = with_lora(tiny_model(family, **config)), with_lora(place(tiny_model(family, **config)))
    placed.load_state_dict(whole.state_dict())
    options = {"num_generations": 2, "max_new_tokens": 19, "top_k": 200, "top_p": 0.9}
    groups = sample(placed, **options)
    assert token_ids_of(groups) == token_ids_of(sample(whole, **options))
    assert worst_error(whole, PROMPTS, groups) < 1e-4
    assert decoder_of(placed) == decoder_of(whole)


def three_turns(model):
    """Each turn's requests and completions. One episode sits a turn out, and one has its past rewritten."""
    engine = OwnEngine(model, Sampling(1.0, 1.0, 0), tuple(STOPS), Ranks())
    requests = [Request(tuple(prompt), 4 + 3 * number, 0, number) for prompt in PROMPTS for number in range(2)]
    for turn in range(3):
        late = [requests.pop(0)] if turn == 1 else []
        turns = engine.complete(requests)
        yield requests, [each.completion for each in turns]
        requests = [
            request._replace(context=(*request.context, *completion.token_ids, *tokens(1 + at % 3, at)), trace=trace)
            for at, (request, (completion, trace)) in enumerate(zip(requests, turns, strict=True))
        ]
        requests[-1] = requests[-1]._replace(context=requests[-1].context[:3] + requests[-1].context[5:])
        requests += late


def goes_on_from_cached_keys(place, family="llama", **config):
    whole = tiny_model(family, **config)
    for requests, completions in three_turns(place(tiny_model(family, **config))):
        assert worst_error(whole, [list(each.context) for each in requests], [[each] for each in completions]) < 1e-4
        for request, completion in zip(requests, completions, strict=True):
            assert completion.finished or len(completion.token_ids) == request.room
            assert len(completion.token_ids) <= request.room


def generates_in_bfloat16(place):
    model = place(with_lora(tiny_model()))
    with torch.autocast(model.device.type, torch.bfloat16):
        groups = sample(model, max_new_tokens=4)
        assert decoder_of(model) == "SharedPrefixDecoder"
    assert 1e-4 < worst_error(model, PROMPTS, groups) < 0.1


def host_reads_for_16_more_tokens(place):
    model, counts = place(tiny_model("mistral", num_hidden_layers=1)), []
    decoder_of(model)
    for limit in (2, 18):
        with HostReads() as reads:
            sample(model, max_new_tokens=limit, top_k=200, top_p=0.9, stop_token_ids=STOPS[:6])
        counts.append(reads.count)
    return counts[1] - counts[0]
