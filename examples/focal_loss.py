"""A trainer with its own loss, metric and argument, which gets all of `axo train` from `axo_core.main`.

    python examples/focal_loss.py examples/focal_loss.yaml --focal_gamma 1
    torchrun --nproc-per-node 2 examples/focal_loss.py examples/focal_loss.yaml

Focal loss (Lin et al., 2017) scales each target's loss by (1 - p)^gamma, so tokens that are already likely count less.
"""

from dataclasses import dataclass, field

from axo_core import AxolotlTrainer, AxolotlTrainingArguments, main


@dataclass
class FocalArguments(AxolotlTrainingArguments):
    focal_gamma: float = field(default=2.0, metadata={"help": "How much less likely tokens count. 0: cross-entropy."})


class FocalTrainer(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logprobs = self.token_logprobs(model, inputs)[inputs["shift_labels"] != -100]
        probabilities = logprobs.exp()
        # The clamp keeps the gradient finite at p = 1 when gamma is below 1.
        losses = -((1 - probabilities).clamp(min=1e-6) ** self.args.focal_gamma) * logprobs

        if len(logprobs):
            kind = "train" if model.training else "eval"
            self.store_metrics({"target_probability": probabilities.detach().mean()}, kind, weight=len(logprobs))
        # A sum over the whole step's count, not a mean: packing, accumulation and ranks then change nothing.
        loss = losses.sum() / num_items_in_batch
        return (loss, {}) if return_outputs else loss


if __name__ == "__main__":
    main(trainer_cls=FocalTrainer, args_cls=FocalArguments)
