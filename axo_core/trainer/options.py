"""The training arguments that belong to no mixin."""

from dataclasses import dataclass

from axo_core.options import option


@dataclass
class PackingOptions:
    sample_packing: bool = option(False, "Pack training samples into rows, with no padding.")
    eval_sample_packing: bool | None = option(None, "Pack evaluation samples. Unset, it follows sample_packing.")
    max_seq_length: int = option(2048, "The longest sample when packing, and the longest response with its prompt.")
    multipack_real_batches: bool = option(
        False, "Make batch-size rows of max_seq_length tokens, and not one row of batch size × max_seq_length."
    )
    sample_packing_sequentially: bool = option(False, "Fill rows in the order drawn, which packs less tightly.")
    sample_packing_group_size: int | None = option(None, "Pack within windows of this many samples.")
    sample_packing_bin_size: int | None = option(None, "The most samples in a row.")
    sample_packing_effort: str = option("tight", "`tight` finds the fewest rows; `fast` plans sooner.")
    sample_packing_efficiency: float | None = option(None, "Accepted, and without effect: step counts are exact.")
    curriculum_sampling: bool = option(False, "Keep the dataset's order, packed or not.")
    pretraining: bool = option(False, "Rows arrive packed, with positions that restart, or as a stream.")
    excess_length_strategy: str = option("drop", "For samples over max_seq_length: drop, truncate, split or raise.")
    tree_packing: bool = option(False, "Put samples that share a prefix into one row, and compute that prefix once.")
    keep_together: str | None = option(None, "A column. Samples with the same value in it share a row.")


@dataclass
class LossOptions:
    fused_loss: bool | None = option(None, "Compute the loss without logits. Unset: wherever batches are packed.")
    fused_layers: bool | None = option(
        None, "Run norms, gated MLPs and LoRA with a backward pass that keeps less. Unset: wherever the loss is fused."
    )
    keep_half_precision_weights: bool = option(
        False, "Train half-precision weights as they are, though small updates are then rounded away."
    )


@dataclass
class NonFiniteOptions:
    max_non_finite_steps: int | None = option(
        3, "Skip steps whose loss or gradient is not finite, and stop after this many in a row."
    )


@dataclass
class AcceleratorOptions:
    fp8: bool = option(False, "Multiply in float8, through torchao. Use with torch_compile.")
