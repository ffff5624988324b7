"""The flash-attention package that a model was loaded with, for rows of whole samples.

Its backward pass cannot be given a log-sum-exp, so shared prefixes and sinks go to torch's kernels.
"""

from dataclasses import dataclass

from torch import Tensor

from axo_core.attention.blocks import Blocks, Rule, cover_in_order, cut_at_chunks
from axo_core.attention.cuda import HALF, WIDEST_FLASH_HEAD
from axo_core.attention.pieces import plan_calls
from axo_core.attention.varlen import Call


@dataclass(frozen=True)
class FlashAttention:
    """`name` is one of transformers' flash-attention implementations."""

    name: str

    def takes(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> bool:
        size = query.shape[-1]
        fits = query.dtype in HALF and size == value.shape[-1] and size <= WIDEST_FLASH_HEAD and size % 8 == 0
        # Only version 2 has dropout, and transformers leaves it out for the others silently.
        has_rule = rule.dropout == 0 or self.name == "flash_attention_2"
        if not (fits and has_rule and blocks.are_whole):
            return False
        spans = (span for block in blocks for span in block.keys)
        return blocks.once("in place", lambda: cover_in_order(spans, blocks.queries))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Tensor:
        from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

        def derive() -> Call:
            (pieces,) = plan_calls(cut_at_chunks(blocks, rule.chunk), None, pads=False)
            return Call(pieces, query.device)

        call = blocks.once((self.name, rule.chunk, query.device), derive)
        (_, varlen, *_), (keywords, *_) = lazy_import_flash_attention(self.name)
        output = varlen(
            query,
            key,
            value,
            cu_seqlens_q=call.offsets[0],
            cu_seqlens_k=call.offsets[1],
            **keywords(
                query_length=call.most_queries,
                key_length=call.most_keys,
                is_causal=True,
                dropout=rule.dropout,
                softmax_scale=rule.scale,
                sliding_window=rule.window,
                softcap=rule.softcap,
                max_seqlen_q=call.most_queries,
                max_seqlen_k=call.most_keys,
            ),
        )
        result: Tensor = output[0] if isinstance(output, tuple) else output
        return result
