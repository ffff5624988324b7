"""What single families that see images need besides being shrunk, and why some are not tried."""

from tests.sweep.families import _particular
from tests.sweep.released import ALTERNATING

PATCH, SIDE = 8, 32
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
GRIDS = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32]]}

_NOT_TRIED = {
    "it is an encoder-decoder": "florence2 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder",
    "it takes no images": "evolla instructblipvideo mistral4",
    "it is not trained to write the next token": "diffusion_gemma pi0 pi05 shieldgemma2",
    "its tower needs timm, and so torchvision": "fast_vlm gemma3n perception_lm",
}
NOT_TRIED = {family: reason for reason, families in _NOT_TRIED.items() for family in families.split()}

# These name no processor, or none for Pillow, of their own.
BORROWED = {
    "cosmos3_omni": "qwen3_vl",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm4v",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "qwen3_vl_moe": "qwen3_vl",
}
# Where the mapping names none. SmolVLM's first release has Idefics 3's, and that of its second needs num2words.
PROCESSOR_CLASSES = {
    "glmga": "Glm46VProcessor",
    "kosmos-2": "Kosmos2Processor",
    "kosmos-2.5": "Kosmos2_5Processor",
    "smolvlm": "Idefics3Processor",
}

_FRAMED = ["<image_start_token>", "<image_end_token>"]
_OMNI_FRAME = ["<vision_bos_token>", "<vision_eos_token>"]
# What the chat template writes around an image's placeholder.
FRAMES = {"ernie4_5_vl_moe": _FRAMED, "hunyuan_vl": _FRAMED, "qwen2_5_omni": _OMNI_FRAME, "qwen3_omni_moe": _OMNI_FRAME}
# Special tokens that the code does not spell, or whose ids a config names. They have the ids from 3 on.
TOKENS = {
    "chameleon": ["<image_token>"],
    "fuyu": ["|SPEAKER|", "|NEWLINE|"],
    "minicpmv4_7": [*_FRAMED, "<slice_start_token>", "<slice_end_token>"],
    "ovis2": ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>", "<IMG_ATOM>"],
    **FRAMES,
}
_BOS = {"bos_token": "<|im_start|>"}
TOKENIZERS = {
    "chameleon": {"sep_token": "<|pad|>"},
    "cohere_compass": {"extra_special_tokens": {}},
    **dict.fromkeys(("emu3", "mllama", "paligemma"), _BOS),
}

_ONE_FRAME = {"temporal_patch_size": 1}
_SLICES = {"scale_resolution": SIDE, "max_slice_nums": 4}
IMAGE_PROCESSORS = {
    "aria": {"max_image_size": 490},
    "deepseek_ocr2": {"size": {"height": 48, "width": 48}, "tile_size": 48},
    "deepseek_vl_hybrid": {"high_res_size": {"height": SIDE, "width": SIDE}},
    "dots3_note": _ONE_FRAME,
    "emu3": {"min_pixels": 16 * 16, "max_pixels": 64 * 64},
    "fuyu": {"patch_size": {"height": PATCH, "width": PATCH}},
    "glm5_next": {"min_image_tokens": 1, "max_image_tokens": 16},
    "llava_onevision1_5": _ONE_FRAME,
    "minicpmv4_6": _SLICES,
    "minicpmv4_7": _SLICES,
    "ovis2": {"crop_to_patches": True},
    "paligemma": {"image_seq_length": 16},
    "video_llava": {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}},
}
# Attributes of the processor.
PROCESSORS = {
    "aria": {"size_conversion": {490: 4}, "images_kwargs": {"max_image_size": 490}},
    "aya_vision": {"img_size": SIDE, "patch_size": 2 * PATCH},
    "chameleon/completion": {"return_for_text_completion": True},
    "cosmos3_edge": {"return_mm_token_type_ids": True},
    "deepseek_ocr2": {"patch_size": 1, "images_kwargs": {"max_patches": 2}},  # its tower has 144 queries at any size
    "got_ocr2": {"num_image_tokens": 4},
    "granite4_vision": {"downsample_rate": "1/2"},
}

_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
_WINDOWS = {"fullatt_block_indexes": [1], "window_size": 32}
_SAM = {"patch_size": PATCH, "output_channels": 8, "window_size": 2, "global_attn_indexes": [1], "mlp_dim": 48}
_VQ = {"base_channels": 32, "num_res_blocks": 1}
_WITH_MROPE = {"text_config": {"rope_parameters": MROPE}}
_OMNI = {"audio_config": {"output_dim": 32, "num_mel_bins": 8, "downsample_hidden_size": 8}, "vision_start_token_id": 3}
_MINICPM = {"insert_layer_id": 1, **_WITH_MROPE}
_MINICPM_IDS = {"image_start_id": 3, "image_end_id": 4, "slice_start_id": 5, "slice_end_id": 6}
_GEMMA4_TOWER = _particular("gemma4")["vision_config"] | {"pooling_kernel_size": 2, "position_embedding_size": 128}
# With four layers and narrower heads, its own code in float32 is 4e-5 from float64.
_GEMMA4_LARGE = {
    "use_bidirectional_attention": "vision",
    "head_dim": 16,
    "global_head_dim": 16,
    "num_kv_shared_layers": 0,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
CONFIGS = {
    "aria": {"vision_config": {"image_size": 490, "patch_size": 70}, "projector_patch_to_query_dict": {49: 4}},
    "chameleon/completion": {
        "vq_config": _VQ | {"channel_multiplier": [1] * 4, "num_embeddings": 10, "latent_channels": 8, "embed_dim": 8},
        "vocabulary_map": {"<image>": 3} | {f"IMGIMG{letter}Z": 200 + n for n, letter in enumerate("ABCDEFGHIJ")},
    },
    "cohere_compass": {"vision_config": _DEEPSTACK, "text_config": _particular("cohere_compass_text")},
    "cosmos3_edge": {"vision_config": {"num_patches": 16}, "projector_hidden_size": 48},
    "deepseek_ocr2": {
        "vision_config": {"sam_config": _SAM | {"image_size": 48, "downsample_channels": [16, 32]}},
        "text_config": {"mlp_layer_types": ["dense", "sparse"] * 2, "max_position_embeddings": 2048},
    },
    "deepseek_vl_hybrid": {"high_res_vision_config": _SAM},
    "ernie4_5_vl_moe": {
        "text_config": {"rope_parameters": MROPE | {"mrope_section": [1, 1, 2]}, "moe_intermediate_size": [16, 16]}
    },
    "gemma3": {"text_config": ALTERNATING},
    "gemma4": {"vision_config": _GEMMA4_TOWER},
    "gemma4/large": {"vision_config": _GEMMA4_TOWER, "text_config": _GEMMA4_LARGE},
    "glm46v": _WITH_MROPE,
    "glm5_next": {"vision_config": {"projection_intermediate_size": 48}, "text_config": {"index_kpool": 2}},
    "glmga": _WITH_MROPE,
    "got_ocr2": {"vision_config": _SAM | {"patch_size": 4}},
    "granite4_vision": {
        "vision_config": {"hidden_size": 64},
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-2, 0]],
        "spatial_target_layers": [1, 2, 3, 4],
        "text_config": {"num_hidden_layers": 5},
        **GRIDS,
    },
    "granite_docling": {"vision_config": _DEEPSTACK | {"scale_factor": 2}},
    "hunyuan_vl": {
        "vision_config": {"max_image_size": 64},
        "text_config": {"rope_parameters": MROPE | {"mrope_section": [1] * 4}, "head_dim": 8},
    },
    "janus": {
        "vision_config": {"projection_dim": 32},
        "vq_config": _VQ | {"channel_multiplier": [1], "projection_dim": 32, "image_token_embed_dim": 32},
    },
    "llava_next": GRIDS,
    "llava_next_video": GRIDS,
    "llava_onevision": GRIDS,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM | _MINICPM_IDS,
    "ovis2": {"visual_indicator_token_ids": [3, 4, 5, 6, 7]},
    "qianfan_ocr": {"vision_config": {"image_size": SIDE, "drop_path_rate": 0.0}},
    "qwen2_5_omni_thinker": {"vision_config": _WINDOWS, **_OMNI},
    "qwen2_5_vl": {"vision_config": _WINDOWS},
    "qwen2_vl": {"vision_config": {"embed_dim": 32}},
    "qwen3_omni_moe_thinker": {"vision_config": _DEEPSTACK, **_OMNI},
    "qwen3_vl": {"vision_config": _DEEPSTACK},
    "qwen3_vl_moe": {"vision_config": _DEEPSTACK},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
