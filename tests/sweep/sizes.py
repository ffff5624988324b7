"""What each size in a config shrinks to, and what single families need besides."""

from tests.tiny import VOCAB

LAYERS = 4
_NAMES = {
    VOCAB: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    48: """
        intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff d_inner dff dim_ff mlp_dim
        feed_forward_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size
    """,
    # With few indexer heads, sparse attention's scores tie, and the keys that it then picks are arbitrary.
    32: """
        hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim out_hidden_size lru_width backbone_hidden_size image_size index_n_heads indexer_n_heads
    """,
    16: """
        moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank
        router_hidden_size block_multiple_of patch_size num_position_embeddings prompt_mid_dim
    """,
    8: """
        head_dim global_head_dim d_head d_kv dim_head kv_channels attention_head_size qk_nope_head_dim qk_rope_head_dim
        v_head_dim swa_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim
        indexer_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size mamba_dt_rank
        hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank pronunciation_embed_dim shape_embed_dim
    """,
    # Shorter than the samples, so that a window or a chunk matters.
    6: "sliding_window sliding_window_size attention_chunk_size attention_window_size local_attention index_topk",
    LAYERS: """
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        mm_tokens_per_image mamba_n_heads
    """,
    2: """
        num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk top_k_experts index_num_heads depth
        zero_expert_num num_kv_shared_layers o_groups
    """,
    1: "n_group topk_group num_expert_group n_groups first_k_dense_replace num_dense_layers n_shared_experts",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
# Left unset, these would leave a family without GQA or without experts.
ALWAYS_SET = {"num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"}

_HYBRID = ["linear_attention", "full_attention"] * 2
_CONVOLUTION = {"layer_types": ["conv", "full_attention"] * 2}
_INDEXER = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
BY_FAMILY = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config": {"hidden_size_global": 32},
        "decoder_config": {"hidden_size_global": 32},
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32, "mlp_layer_types": ["dense"] * LAYERS},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32, "downsample_hidden_size": 8},
    },
    "falcon_h1": {"mamba_d_ssm": 32},
    "gemma4": {
        "vision_config": {
            "model_type": "gemma4_vision",
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 8,
            "position_embedding_size": 16,
        }
    },
    "got_ocr2": {"vision_config": {"output_channels": 8}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 6},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": _CONVOLUTION,
    "lfm2_moe": _CONVOLUTION,
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 8},
    "phi4_multimodal_audio": {
        "num_blocks": 1,
        **dict.fromkeys(("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 32),
    },
    "qwen4_exp_text": _INDEXER,
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds": False, "local_attn_chunk_length": 1},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
