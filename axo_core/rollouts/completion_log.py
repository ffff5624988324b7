"""`completions.jsonl`: one prompt's completions from each set of rollouts, a line each, with their rewards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from axo_core.monitoring import logfile
from axo_core.monitoring.text import WarnOnce
from axo_core.rollouts.groups import Group
from axo_core.rollouts.rewards.functions import Floats

FILE_NAME = "completions.jsonl"


class CompletionLog:
    """As with `logging.jsonl`, a new run moves an earlier file aside, and a resumed one drops what it will redo."""

    def __init__(self, folder: Path) -> None:
        self.path, self._warn = folder / FILE_NAME, WarnOnce()

    def begin(self, steps_done: int) -> None:
        with self._despite_failure():
            if steps_done:
                logfile.resume(self.path, steps_done, history=(), evaluates_again=False)
            else:
                logfile.start(self.path)

    def write(self, step: int, group: Group, names: Sequence[str], advantages: Floats) -> None:
        with self._despite_failure(), logfile.open_to_append(self.path) as file:
            for at, episode in enumerate(group.episodes):
                record = {
                    "prompt": group.prompts[at],
                    "completion": episode.turns or group.texts[at],
                    "finished": episode.finished,
                    "reward": group.rewards[at],
                    "rewards": dict(zip(names, group.scores[at], strict=True)),
                    "advantage": advantages[at],
                    "extra": {name: values[at] for name, values in group.extras.items()},
                }
                file.write(logfile.line_for(record, step))

    @contextmanager
    def _despite_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # which is no reason to lose the run
            self._warn(f"Cannot write {self.path} ({error}). Training goes on.")
