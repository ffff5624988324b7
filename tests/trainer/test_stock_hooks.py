"""The Trainer's private hooks may change in any release of transformers. These are the ones that we build on."""

import inspect

import pytest
from transformers import Trainer

from axo_core import AxolotlTrainer

HOOKS = {
    "_get_output_dir": "trial",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
    "_load_scaler": "checkpoint",
    "_load_callback_state": "",
    "_determine_best_metric": "metrics trial",
    "_get_grad_norm": "model grad_norm",
    "_save_rng_state": "output_dir",
    "_load_rng_state": "checkpoint",
    "_save_optimizer_and_scheduler": "output_dir",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_finalize_training": "trial num_train_samples start_time",
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_get_num_items_in_batch": "batch_samples device",
    "_get_train_sampler": "train_dataset",
    "_get_eval_sampler": "eval_dataset",
    "_build_accelerator_args": "kwargs",
    "_remove_unused_columns": "dataset description",
    "_get_collator_with_removed_columns": "data_collator description",
    "_set_signature_columns_if_needed": "",
    "_prepare_inputs": "inputs",
    "get_batch_samples": "epoch_iterator num_batches device",
    "get_cp_size": "",
    "set_initial_training_values": "args dataloader",
    "training_step": "model inputs num_items_in_batch",
    "prediction_step": "model inputs prediction_loss_only ignore_keys",
    "evaluation_loop": "dataloader description prediction_loss_only ignore_keys metric_key_prefix",
    "_get_dataloader": "dataset description batch_size sampler_fn is_training dataloader_key",
    "_track_num_input_tokens": "inputs",
    "_update_auto_batch_size": "batch_size",
    "_wrap_model": "model training dataloader",
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_keeps_its_signature(hook):
    assert list(inspect.signature(getattr(Trainer, hook)).parameters) == ["self", *HOOKS[hook].split()]


def test_every_private_hook_that_we_override_is_pinned():
    ours = [cls for cls in AxolotlTrainer.__mro__ if cls.__module__.startswith("axo_core")]
    private = {name for cls in ours for name in vars(cls) if name.startswith("_") and not name.startswith("__")}
    overridden = {name for name in private if callable(getattr(Trainer, name, None))}
    assert "_save" in overridden
    assert overridden <= set(HOOKS)
