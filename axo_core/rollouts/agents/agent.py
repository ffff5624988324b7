"""Plays episodes with tools: the model takes a turn, its calls are answered, and so on until it calls nothing."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from axo_core.data.chat.messages import Message, Tool
from axo_core.names import printable
from axo_core.rollouts.agents.conversation import ChatFormat
from axo_core.rollouts.agents.tools import UnknownToolError, Workspace
from axo_core.rollouts.engines import Engine, Request, Turn
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.options import RolloutOptions

logger = logging.getLogger(__name__)
# The seconds for which a turn waits for all replies. Within them, timing has no say in what shares a batch.
PATIENCE = 1.0
_LONGEST_TOKEN = 256  # in characters, so that a huge reply need not be tokenised to be found too long


@dataclass(eq=False)
class Play:
    """An episode in progress.

    Attributes:
        request: for its next turn, or for the one whose calls are being answered.
        rendered: the tokens that the chat template gives for the conversation before that turn.
        replies: to that turn's calls, due by `deadline`.
        refusal: why the run cannot go on.
    """

    prompt: list[Message]
    tools: list[Tool]
    workspace: Workspace
    request: Request
    episode: Episode
    rendered: list[int]
    replies: list[Future[object]] = field(default_factory=list)
    deadline: float = math.inf
    refusal: str | None = None

    @property
    def is_answered(self) -> bool:
        return all(reply.done() for reply in self.replies) or time.monotonic() >= self.deadline


@dataclass(frozen=True)
class Agent:
    """`patience` is how long the other episodes wait for a slow tool, and `warned` the failures shown so far."""

    chat: ChatFormat
    options: RolloutOptions
    patience: float = PATIENCE
    warned: set[tuple[str, type]] = field(default_factory=set)

    def play(self, plays: Sequence[Play], engine: Engine) -> None:
        """Bring each episode to its end. The engine's ranks must call this together."""
        waves = engine.waves([play.request.context for play in plays], self.options.max_completion_length)
        ready: list[Play] = []
        calling: list[Play] = []
        while engine.ranks.any(bool(waves or ready or calling)):
            if waves and not (ready or calling):
                ready = [plays[at] for at in waves.pop(0)]
            turns = engine.complete([play.request for play in ready])
            fresh = [play for play, turn in zip(ready, turns, strict=True) if self._take_turn(play, turn)]
            calling += fresh
            self._wait(fresh, calling)
            answered = [play for play in calling if play.is_answered]
            calling = [play for play in calling if play not in answered]
            continuing = [play for play in answered if self._take_replies(play)]
            for play in {*ready, *answered} - {*continuing, *calling}:
                play.request = play.request._replace(trace=None)  # which holds a whole batch's keys
            ready = continuing

    def _take_turn(self, play: Play, turn: Turn) -> bool:
        """Whether it has made calls, which are then on their way."""
        episode, completion, context = play.episode, turn.completion, play.request.context
        is_last = sum(each["role"] == "assistant" for each in episode.turns) >= self.options.max_tool_calling_iterations
        message = self.chat.read(completion.token_ids, context, play.tools)
        episode.add(context, completion)
        episode.turns.append(message or self.chat.plain(completion.token_ids))
        episode.events["malformed"] += message is None and completion.finished
        if message is None or not message.get("tool_calls") or not completion.finished or is_last:
            return False
        play.request = play.request._replace(trace=turn.trace)
        play.deadline = time.monotonic() + (self.options.tool_timeout or math.inf)
        functions = [call["function"] for call in message["tool_calls"]]
        play.replies = [play.workspace.call(each["name"], each["arguments"]) for each in functions]
        episode.events["call"] += len(functions)
        return True

    def _wait(self, fresh: list[Play], calling: list[Play]) -> None:
        """For the `fresh` calls while patience lasts, and then until any episode can go on."""
        end = time.monotonic() + self.patience
        for play in fresh:
            wait(play.replies, _seconds_until(min(end, play.deadline)))
        while calling:
            running = [reply for play in calling for reply in play.replies if not reply.done()]
            if any(play.is_answered for play in calling):
                return
            wait(running, _seconds_until(min(play.deadline for play in calling)), FIRST_COMPLETED)

    def _take_replies(self, play: Play) -> bool:
        """Whether the episode goes on. Its next request is then ready."""
        episode, limit = play.episode, self.options.max_completion_length
        message = episode.turns[-1]
        replies = [self._reply(play, *pair) for pair in zip(message["tool_calls"], play.replies, strict=True)]
        if episode.events["timeout"]:
            play.workspace.abandon()
            episode.turns += replies
        if episode.events["timeout"] or play.refusal:
            return False
        if sum(len(reply["content"]) for reply in replies) > _LONGEST_TOKEN * limit:
            episode.events["oversized"] += 1
            return False
        try:
            rendered = self.chat.tokens(play.prompt, episode.turns + replies, play.tools)
        except (ValueError, TypeError, RecursionError) as error:  # a template may refuse two calls, or text be invalid
            self._warn("The chat template", error, "ends its episode")
            episode.events["malformed"] += 1
            return False
        so_far = episode.branches[-1].token_ids
        added = self.chat.after_turn(play.rendered, rendered, message, replies, stop=so_far[-1])
        context = rendered if added is None else so_far + added
        room = limit - max(len(context) - len(episode.prompt_ids), len(episode.logprobs))
        if room < 1:
            episode.events["oversized"] += 1
            return False
        episode.turns += replies
        play.request, play.rendered = play.request._replace(context=tuple(context), room=room), rendered
        return True

    def _reply(self, play: Play, call: Message, outcome: Future[object]) -> Message:
        name, events = call["function"]["name"], play.episode.events
        if outcome.cancel():
            events["timeout"] += 1
            late = TimeoutError(f"No reply within {self.options.tool_timeout:g} seconds.")
            self._warn(f"The tool {name}", late, "ends its episode")
            content = _error_text(late)
        elif (error := outcome.exception()) is None:
            try:
                content = _result_text(play, name, outcome.result())
            except Exception as failure:  # such as an integer with too many digits to be written out
                events["exception"] += 1
                content = _error_text(failure)
        elif isinstance(error, UnknownToolError):
            events["unknown"] += 1
            content = _error_text(error)
        else:
            events["exception"] += 1
            self._warn(f"The tool {name}", error, "is its reply")
            content = _error_text(error)
        answers = {"tool_call_id": call["id"]} if "id" in call else {}
        return {"role": "tool", "name": name, "content": content, **answers}

    def _warn(self, culprit: str, error: BaseException, effect: str) -> None:
        if (culprit, type(error)) not in self.warned:
            self.warned.add((culprit, type(error)))
            shown = printable(f"{culprit} gave {error!r}"[:400])
            logger.warning("%s. Such an error %s, and is counted under tools/ in the logs.", shown, effect)


def _seconds_until(moment: float) -> float | None:
    return None if moment == math.inf else max(0.0, moment - time.monotonic())


def _error_text(error: BaseException) -> str:
    """As TRL words it."""
    return str({"error": str(error)})


def _result_text(play: Play, name: str, result: object) -> str:
    parts = result if isinstance(result, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if any(kind == "image" and "image" in part for kind, part in zip(kinds, parts, strict=True)):
        play.refusal = f"The tool {name} returned an image, but episodes hold only text. Return text."
    if kinds and all(kind == "text" and "text" in part for kind, part in zip(kinds, parts, strict=True)):
        return "".join(str(part["text"]) for part in parts)
    return str(result)
