"""Where a loss of TRL's, which Axolotl uses too, differs from ours of the same name."""

from axo_core.cli.conversion.ledger import Ledger


def check_orpo_batch(ledger: Ledger) -> None:
    """Call it on a finished ledger. TRL's NLL term is a mean over a batch's tokens, and ours is a mean over pairs."""
    batch_size = ledger.result.get("per_device_train_batch_size", 8)
    if "orpo_alpha" in ledger.result and batch_size != 1:
        ledger.lose(
            "per_device_train_batch_size",
            f"ORPO's NLL term weighs each pair alike here, and by its length in a batch of {batch_size} there. "
            "The two agree at a batch size of 1",
        )
