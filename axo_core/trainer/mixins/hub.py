"""Pushes to the Hub, and the model card's tags."""

import inspect
import shutil
from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from huggingface_hub import CommitInfo, HfApi, ModelCard
from transformers import Trainer
from transformers.utils.hub import PushInProgress

from axo_core.checkpoint import public_copy

Tags = str | Iterable[str] | None
_COPY_PREFIX = "_pushing-"


class HubMixin(Trainer):
    """Pushes copies that hold no local path. Adds `tag_names` and `dataset_tags` to the model card."""

    push_in_progress: Any = None
    tag_names: Tags = ["axolotl"]  # noqa: RUF012 - never changed in place

    def __init__(self, *args: Any, dataset_tags: Tags = None, **kwargs: Any) -> None:
        self.dataset_tags = dataset_tags
        super().__init__(*args, **kwargs)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As `Trainer.push_to_hub`. `tags` and `dataset_tags` may each be a string or a list."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        kwargs["tags"] = _merged(kwargs.get("tags"), self.tag_names, getattr(self.model, "model_tags", None))
        kwargs["model_name"] = kwargs.get("model_name") or str(self.hub_model_id).rpartition("/")[2]
        self.create_model_card(**kwargs)
        self._finish_current_push()
        copy = self._folder_for_upload()
        public_copy.copy_output(Path(str(self.args.output_dir)), copy)
        upload = self._upload(copy, commit_message, token=token, revision=revision)
        return upload.result() if blocking else upload

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The stock Trainer first copies the model into `output_dir`, where an unfinished run then looks finished."""
        args, checkpoint = self.args, Path(checkpoint_folder)
        if not self.is_world_process_zero() or args.hub_strategy == "end":
            return
        if self._is_uploading() and not args.hub_always_push:
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        message = f"Training in progress, step {self.state.global_step}"
        copy = self._folder_for_upload()
        public_copy.copy_model(checkpoint, copy)
        (copy / "README.md").write_text(f"{message} of {self.state.max_steps}. This is not the finished model.\n")
        self._upload(copy, message)
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            copy = self._folder_for_upload()
            public_copy.copy_checkpoint(checkpoint, copy)
            path_in_repo = "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name
            self._upload(copy, f"{message}, checkpoint", path_in_repo=path_in_repo)

    @cached_property
    def _hub(self) -> HfApi:
        """One client, because it makes its uploads in the order that they were asked for."""
        return HfApi()

    def _is_uploading(self) -> bool:
        return self.push_in_progress is not None and not self.push_in_progress.is_done()

    def _folder_for_upload(self) -> Path:
        output_dir = Path(str(self.args.output_dir))
        if not self._is_uploading():
            for left_over in output_dir.glob(f"{_COPY_PREFIX}*"):
                shutil.rmtree(left_over, ignore_errors=True)
        return Path(mkdtemp(prefix=_COPY_PREFIX, dir=output_dir))

    def _upload(self, copy: Path, message: str | None, **options: Any) -> Future[CommitInfo]:
        """Upload `copy` in the background, and then delete it."""
        options["token"] = options.get("token") or self.args.hub_token
        options["revision"] = options.get("revision") or self.args.hub_revision
        repository = str(self.hub_model_id)
        # A checkpoint replaces its folder whole, or a resume would read the optional files of an earlier step.
        outdated = ["*"] if "path_in_repo" in options else public_copy.outdated_patterns(copy)

        def upload() -> CommitInfo:
            try:
                commit: CommitInfo = self._hub.upload_folder(
                    repo_id=repository, folder_path=copy, commit_message=message, delete_patterns=outdated, **options
                )
            finally:
                shutil.rmtree(copy, ignore_errors=True)
            return commit

        earlier = self.push_in_progress.jobs if self._is_uploading() else []
        job = self._hub.run_as_future(upload)
        self.push_in_progress = PushInProgress([*earlier, job])  # type: ignore[arg-type]
        return job

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """As `Trainer.create_model_card`. `tags` and `dataset_tags` may each be a string or a list."""
        names = list(inspect.signature(super().create_model_card).parameters)
        given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        tags = _merged(given.get("tags"), self.tag_names)
        datasets = _merged(given.pop("dataset_tags", None), self.dataset_tags)
        if datasets and "dataset_tags" in names:
            given["dataset_tags"] = datasets
        given["tags"] = list(tags)
        super().create_model_card(**given)
        if self.is_world_process_zero():
            _complete_card(Path(str(self.args.output_dir), "README.md"), tags=tags, datasets=datasets)


def _complete_card(path: Path, **wanted: list[str]) -> None:
    """Put back what the card lacks: PEFT replaces its tags, and TRL's card takes no dataset tags."""
    card = ModelCard.load(path)
    for key, values in wanted.items():
        present = _merged(card.data.get(key))
        if not set(values) <= set(present):
            card.data[key] = _merged(present, values)
            card.save(path)


def _merged(*groups: Tags) -> list[str]:
    """A new list, in order and without duplicates. The Trainer appends to the list it is given."""
    return list(dict.fromkeys(tag for tags in groups for tag in ([tags] if isinstance(tags, str) else tags or ())))
