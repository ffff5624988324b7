"""What an Axolotl config with a `processor_type` means here."""

from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger
from axo_core.cli.conversion.vision import convert_tower

# The templates under which Axolotl finds the assistant's turns in a sample with images. Under others it trains all.
_WITH_TURNS = """
    qwen2_vl qwen3_5 gemma3 gemma3n gemma4 gemma4_unified llama3_2_vision llama4 pixtral mistral_v7_tekken
""".split()  # noqa: SIM905
# Their generation prompt goes on past the assistant's header, from where Axolotl trains.
_WITH_LEAD = ("qwen3_5", "gemma4", "gemma4_unified")
# The modules that `freeze_mm_modules` freezes.
_TOWERS = """
    vision_tower vision_model vision_encoder embed_vision multi_modal_projector visual audio_tower audio_model
    embed_audio
""".split()  # noqa: SIM905


def convert_labels(ledger: Ledger) -> None:
    """Before the data is converted."""
    ledger.result["axolotl_images"] = True
    if "image_size" not in ledger.left:
        ledger.ignore("image_resize_algorithm", because="image_size is not set")
    if ledger.left.get("chat_template") not in _WITH_TURNS or ledger.take("train_on_inputs"):
        ledger.take("train_on_inputs")
        ledger.result["train_on"] = "all"
        ledger.lose(
            "processor_type",
            "with this template Axolotl trains every turn, and the tokens around an image, which are no targets here",
        )
    elif ledger.left["chat_template"] in _WITH_LEAD:
        ledger.lose(
            "processor_type",
            "with images, an answer is trained from the end of this template's generation prompt, which opens a "
            "thought, and there from the assistant's header",
        )


def convert_weights(ledger: Ledger, base: BaseModel, freezes_towers: bool) -> None:
    convert_tower(ledger, base, _TOWERS if freezes_towers else ())
