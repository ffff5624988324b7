"""Samples with vLLM, through TRL's adapter, which also sends it the weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedTokenizerBase

from axo_core.overrides import shadowed
from axo_core.parallel.ranks import Ranks, failing_together
from axo_core.rollouts.decoding.generation import Completion
from axo_core.rollouts.decoding.prefix_tree import Prompt
from axo_core.rollouts.engines import Request, Turn
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.options import RolloutOptions

_MOST_SEQUENCES = 256
_FIXED_PROMPTS = (64, 4)  # and the tokens of each


class VllmEngine:
    """One trainer's. vLLM starts, or its server is first called, when the weights are first sent.

    Attributes:
        adapter: TRL's `VLLMGeneration`.
    """

    def __init__(self, options: RolloutOptions, accelerator: Accelerator, ranks: Ranks) -> None:
        self.options, self._accelerator = options, accelerator
        self.ranks = ranks if options.vllm_mode == "server" else Ranks()  # the first rank speaks to a server for all
        self.adapter: Any = None
        self._stops: tuple[int, ...] = ()
        self._limit: int | None = None

    def update(
        self, model: nn.Module, tokenizer: PreTrainedTokenizerBase, stops: tuple[int, ...], limit: int | None
    ) -> None:
        """Send the weights and the options as they are now. All ranks must call this together."""
        self._stops, self._limit = stops, limit
        if self.adapter is None:
            self.adapter = self._start(model, tokenizer)
        self.adapter.model, self.adapter.temperature = model, self.options.rollout_temperature
        self.adapter.max_completion_length = self.options.max_completion_length
        self.adapter.generation_kwargs["stop_token_ids"] = list(stops)
        self.adapter.sync_weights()

    def waves(self, contexts: Sequence[Prompt], room: int) -> list[list[int]]:
        return [list(range(len(contexts)))] if contexts else []

    def complete(self, requests: Sequence[Request]) -> list[Turn]:
        """A call has one bound on new tokens, so a context that leaves less room than that waits for a later one."""
        turns: dict[int, Turn] = {}
        waiting = dict(enumerate(requests))
        while room := max(self.ranks.gather([each.room for each in waiting.values()]), default=0):
            fitting = [at for at, each in waiting.items() if not self._limit or len(each.context) + room <= self._limit]
            self.adapter.max_completion_length = room
            _, token_ids, logprobs, *_ = self.adapter.generate([list(waiting[at].context) for at in fitting], None, 1)
            for at, ids, values in zip(fitting, token_ids, logprobs, strict=True):
                turns[at] = Turn(self._completion(ids, values, waiting.pop(at).room))
        return [turns[at] for at in range(len(requests))]

    def fixed_answers(self, vocabulary: int) -> list[Episode]:
        """The likeliest token after each of some prompts. They are random, so that the model is sure of none."""
        prompts = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, _FIXED_PROMPTS).tolist()
        with shadowed(self.adapter, temperature=0.0):
            turns = self.complete([Request(tuple(prompt), 1, 0, 0) for prompt in prompts])
        return [Episode.of(prompt, turn.completion) for prompt, turn in zip(prompts, turns, strict=True)]

    def _completion(self, token_ids: Sequence[int], logprobs: Sequence[list[float | None]], room: int) -> Completion:
        """Each of `logprobs` is a list of one, with None for NaN."""
        numbers = [float("nan") if values[0] is None else values[0] for values in logprobs[:room]]
        kept = list(token_ids[:room])
        return Completion(kept, numbers, finished=kept[-1] in self._stops)

    def _start(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> object:
        from trl.generation.vllm_generation import VLLMGeneration

        options = self.options
        adapter = VLLMGeneration(
            model,
            self._accelerator,
            tokenizer,
            mode=options.vllm_mode,
            server_base_url=options.vllm_server_base_url,
            gpu_memory_utilization=options.vllm_gpu_memory_utilization,
            max_model_length=self._limit,
            max_num_seqs=_MOST_SEQUENCES,
        )
        with failing_together():
            if options.vllm_mode == "server" and self.ranks.is_first and options.rollout_temperature != 1:
                mode = adapter.vllm_client.get_server_info()["model_config"]["logprobs_mode"]
                if mode != "processed_logprobs":
                    raise ValueError(
                        f"The vLLM server reports {mode}, which leave out rollout_temperature. Start it with "
                        "--logprobs-mode processed_logprobs."
                    )
        return adapter
