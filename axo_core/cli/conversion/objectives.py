"""What TRL's losses, which Axolotl uses too, mean here, and where they differ from ours of the same name."""

from axo_core.cli.conversion.ledger import Ledger


def convert_simpo(ledger: Ledger, beta: object, tool: str) -> None:
    ledger.result |= {"objective": "simpo", "simpo_beta": beta}
    if ledger.take("cpo_alpha", default=1.0):
        ledger.lose("cpo_alpha", f"SimPO has no NLL term here, and {tool}'s default gives it one unless this is 0")


def convert_dpo(ledger: Ledger, beta: object, loss_type: object) -> None:
    nll_weight = ledger.take("rpo_alpha")
    ledger.result |= {"objective": "dpo", "dpo_beta": beta, "dpo_loss_type": loss_type, "dpo_nll_weight": nll_weight}


def lone(loss_type: object) -> object:
    """TRL takes a list of losses, and a list of one is that loss."""
    return loss_type[0] if isinstance(loss_type, list) and len(loss_type) == 1 else loss_type


def check_orpo_batch(ledger: Ledger) -> None:
    """Call it on a finished ledger. TRL's NLL term is a mean over a batch's tokens, and ours is a mean over pairs."""
    batch_size = ledger.result.get("per_device_train_batch_size", 8)
    if "orpo_alpha" in ledger.result and batch_size != 1:
        ledger.lose(
            "per_device_train_batch_size",
            f"ORPO's NLL term weighs each pair alike here, and by its length in a batch of {batch_size} there. "
            "The two agree at a batch size of 1",
        )
