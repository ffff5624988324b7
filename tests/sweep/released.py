"""What each family's released checkpoints turn on and its default config leaves off, at the tiny size.

A family's entry joins the features of all its checkpoints. Where two exclude each other, a variant has the second. A
feature that begins only at some length, such as a sparse layer's budget, begins here within the sweep's samples.
"""

TIED = {"tie_word_embeddings": True}
WINDOW = {"sliding_window": 6}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, **WINDOW}
GROUPED_ROUTING = {"n_group": 2, "topk_group": 1}
SCALED_EMBEDDING = {"scale_embedding": True}


def _rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 1e4, **settings}


_PLAIN = _rope("default")
_LINEAR = _rope("linear", factor=8.0)
_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=64)
_LATENT_YARN = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
_LLAMA3 = _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
_DYNAMIC = _rope("dynamic", factor=2.0)


def _longrope(frequencies, **more):
    factors = {"short_factor": [1.0 + i / 4 for i in range(frequencies)], "long_factor": [4.0] * frequencies}
    return _rope("longrope", original_max_position_embeddings=64, **factors, **more)


def _full_layers_with(rope):
    return {"rope_parameters": {"full_attention": rope, "sliding_attention": _PLAIN}}


_GRANITE = {
    "embedding_multiplier": 12.0,
    "logits_scaling": 8.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    **TIED,
}
_SHARED_EXPERT = {"shared_intermediate_size": 16}
_GEMMA4 = {"final_logit_softcapping": 30.0, **ALTERNATING}
_GEMMA4_SMALL = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, **_GEMMA4}
_GEMMA4_LARGE = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    **_GEMMA4,
}
_GEMMA4_MOE = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    **_GEMMA4_LARGE,
}
_QWEN4_BUDGET = {"indexer_budget": 8}
_NGRAM_EMBEDDINGS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 64, "heads_per_ngram": 2, "eos_token_id": 2}

RELEASED = {
    "afmoe": {"mup_enabled": True, "route_scale": 2.8},
    "arcee": {"rope_parameters": _YARN},
    "axk1": {"rope_parameters": _LATENT_YARN, **GROUPED_ROUTING},
    "bart": SCALED_EMBEDDING,
    "blenderbot": SCALED_EMBEDDING,
    "blenderbot-small": SCALED_EMBEDDING,
    "cohere": {"use_qk_norm": True},
    "cohere2_moe": {
        "num_shared_experts": 2,
        "expert_selection_fn": "sigmoid",
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "prefix_dense_intermediate_size": 48,
        "rms_norm_eps": 1e-6,
    },
    "cohere_compass_text": {"logit_scale": 0.25},
    "deepseek_v2": {
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 16.0,
        "topk_method": "group_limited_greedy",
        "rope_parameters": _LATENT_YARN,
        **GROUPED_ROUTING,
    },
    "deepseek_v3": {"rope_parameters": _LATENT_YARN, **GROUPED_ROUTING},
    "deepseek_v32": {"rope_parameters": _LATENT_YARN, **GROUPED_ROUTING},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}},
    "diffllama": {"rope_parameters": _LLAMA3, **TIED},
    "doge": {"keep_window_size": 6, "rope_parameters": _DYNAMIC, **TIED},
    "dots1": {"first_k_dense_replace": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    "dots3_note_text": {
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
        "swa_head_dim": 16,
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 2),
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_qk_nope_head_dim", "swa_v_head_dim"), 8),
        **WINDOW,
    },
    "ergo": {"global_attention_scale": 1.2},
    "ernie": {"use_task_id": True},
    "exaone": {"rope_parameters": _LLAMA3, **TIED},
    "exaone4": {"rope_parameters": _LLAMA3, **TIED},
    "falcon_h1": {
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "lm_head_multiplier": 0.04,
        "embedding_multiplier": 5.6,
        "key_multiplier": 0.4,
        "attention_out_multiplier": 0.9,
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.25,
        "mlp_multipliers": [0.9, 0.6],
        "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
    },
    "gemma3_text": _full_layers_with(_LINEAR),
    "gemma4_text": _GEMMA4_SMALL,
    "gemma4_unified_text": _GEMMA4_LARGE,
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_bias": True, "mlp_bias": True, **_GRANITE},
    "granite_swa": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE | _SHARED_EXPERT,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE | _SHARED_EXPERT,
    "hunyuan_v1_dense": {"rope_parameters": _DYNAMIC | {"alpha": 1000.0}, **TIED},
    "hunyuan_v1_moe": {"rope_parameters": _DYNAMIC | {"alpha": 1000.0}, "num_experts": 4, "moe_topk": 2, **TIED},
    "hyperclovax": {"embedding_multiplier": 10.0, "logits_scaling": 0.125, "attention_multiplier": 0.125},
    "inkling2_loop_text": {"log_scaling_n_floor": 6},
    "inkling2_text": {"log_scaling_n_floor": 6},
    "inkling_text": {"log_scaling_n_floor": 6, "vocab_size": 4160, "unpadded_vocab_size": 4096},
    "internlm3": {"rope_parameters": _DYNAMIC},
    "jamba": TIED,
    "kolibri1_1": {
        "index_pool_size": 12,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "laguna": {
        "num_attention_heads_per_layer": [8, 4] * 2,
        "moe_routed_scaling_factor": 2.5,
        **ALTERNATING,
        **_full_layers_with(_YARN | {"partial_rotary_factor": 0.5}),
    },
    "llama": {"rope_parameters": _LLAMA3, **TIED},
    "llama4_text": {"interleave_moe_layer_step": 2, "rope_parameters": _LLAMA3},
    "mamba2": TIED,
    "marian": SCALED_EMBEDDING,
    "mbart": SCALED_EMBEDDING,
    "mellum": ALTERNATING | _full_layers_with(_YARN),
    "minicpm3": {"rope_parameters": _longrope(4)},
    "minimax": {
        "block_size": 4,
        **dict.fromkeys(("full_attn_alpha_factor", "linear_attn_alpha_factor", "mlp_alpha_factor"), 3.5),
    },
    "minimax_m2": {"rope_parameters": _PLAIN | {"partial_rotary_factor": 0.5}},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 2,
        "index_topk_blocks": 3,
    },
    "ministral": ALTERNATING,
    "ministral3": {
        "rope_parameters": _LATENT_YARN
        | {"factor": 32.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.1},
        **TIED,
    },
    "mllama_text_model": {"rope_parameters": _LLAMA3},
    "nemotron_h": {"routed_scaling_factor": 2.5, "moe_latent_size": 16},
    "olmo": {"clip_qkv": 8.0, **TIED},
    "olmo3": _full_layers_with(_YARN),
    "pegasus": SCALED_EMBEDDING,
    "phi3": {"rope_parameters": _longrope(2, partial_rotary_factor=0.5), "original_max_position_embeddings": 64}
    | WINDOW
    | TIED,
    "phi4_multimodal": {
        "rope_parameters": _longrope(2, partial_rotary_factor=0.5),
        "original_max_position_embeddings": 64,
        **WINDOW,
        **TIED,
    },
    "phimoe": {
        "rope_parameters": _longrope(4, short_mscale=1.24, long_mscale=1.24),
        "attention_bias": True,
        "lm_head_bias": True,
        **WINDOW,
    },
    "qwen2": {"rope_parameters": _YARN, **TIED},
    "qwen3": {"rope_parameters": _YARN, **TIED},
    "qwen3_5_text": TIED,
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen4_exp_text": _NGRAM_EMBEDDINGS,
    "qwen4_moe_text": _NGRAM_EMBEDDINGS | _QWEN4_BUDGET,
    "qwen4_text": _QWEN4_BUDGET,
    "sarvam_mla": {"rope_parameters": _LATENT_YARN},
    "solar_open": {"rope_parameters": _YARN},
    "stablelm": {"use_qkv_bias": True, "qk_layernorm": True, "use_parallel_residual": True},
    "starcoder2": WINDOW,
    "trocr": SCALED_EMBEDDING,
    "zamba2": {
        "num_mem_blocks": 2,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "num_key_value_heads": 4,
    },
    "zaya": {"layer_types": ["hybrid_sliding", "hybrid"] * 2, **WINDOW},
}

# Named `family/variant`. These settings go on top of the family's.
VARIANTS = {
    "deepseek_v2/lite": {"q_lora_rank": None, "topk_method": "greedy"},
    "doge/moe": {"is_moe": True},
    "falcon/40b": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon/rw": {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "gemma4_text/moe": _GEMMA4_MOE,
    "granitemoehybrid/dense": {
        "layer_types": ["full_attention"] * 4,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    },
    "opt/350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
}
