"""A tiny random model of a family that sees images, with its own processor at a tiny resolution."""

import copy
import functools
import importlib
import inspect
import re
import string
import sys
from collections import Counter
from unittest import mock

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, FeatureExtractionMixin, PreTrainedTokenizerFast
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.video_processing_utils import VideoProcessorMixin

from axo_core.loading.processor import taking_any_parts
from tests.sweep.families import _particular, _shrunk, seeded_model
from tests.sweep.released import ALTERNATING

_PATCH, _SIDE = 8, 32
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '(IMAGE)' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_GRIDS = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32]]}
_TOWER = {"patch_size": _PATCH, "initializer_range": 0.1}
_DEEPSTACK = {"vision_config": {"deepstack_visual_indexes": [0, 1]}}
_GEMMA4_TOWER = _particular("gemma4")["vision_config"] | {"pooling_kernel_size": 2, "position_embedding_size": 128}
# With four layers and narrower heads, its own code in float32 is 4e-5 from float64.
_GEMMA4_LARGE = {
    "use_bidirectional_attention": "vision",
    "head_dim": 16,
    "global_head_dim": 16,
    "num_kv_shared_layers": 0,
}
_GEMMA4_LARGE |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
# What a config needs besides being shrunk.
_CONFIGS = {
    "gemma3": {"text_config": ALTERNATING},
    "gemma4": {"vision_config": _GEMMA4_TOWER},
    "gemma4/large": {"vision_config": _GEMMA4_TOWER, "text_config": _GEMMA4_LARGE},
    "idefics2": {"perceiver_config": {"resampler_n_latents": 4, "resampler_head_dim": 8, "resampler_n_heads": 4}},
    "llava_next": _GRIDS,
    "llava_next_video": _GRIDS,
    "llava_onevision": _GRIDS,
    "qwen2_vl": {"vision_config": {"embed_dim": 32}},
    "qwen2_5_vl": {"vision_config": {"fullatt_block_indexes": [1], "window_size": 32}},
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
_IMAGE_PROCESSORS = {
    "patch_size": _PATCH,
    "crop_size": {"height": _SIDE, "width": _SIDE},
    "max_image_size": {"longest_edge": _SIDE},
    "max_patches": 4,
    "max_soft_tokens": 70,
    "pooling_kernel_size": 2,
    **_GRIDS,
}
# transformers' own processor for SmolVLM 2 imports torchvision. SmolVLM's first release has this one.
_PROCESSORS = {"smolvlm": "Idefics3Processor"}
# These name no processor for Pillow of their own.
_BORROWED = {"qwen3_vl_moe": "qwen3_vl", "cosmos3_omni": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm4v"}
FAMILIES = sorted([*MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "gemma4/large"])


def picture(width, height, seed=0):
    coarse = np.random.default_rng([seed, width, height]).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def image_family(family, seed=0):
    """The model and its processor. The same weights for the same seed, and none left at zero."""
    config, processor = copy.deepcopy(_fitted(family))
    return seeded_model(AutoModelForImageTextToText, config, seed), processor


@functools.cache
def _fitted(family):
    """How many tokens a tile takes is a setting of the processor, so those that a tiny tower may give are tried."""
    config, failure = _config(family), None
    for tokens in (4, 16, 1, 17):
        processor = _processor(family.partition("/")[0], config, tokens)
        token = processor.image_token
        inputs = processor(text=[f"a({token})b"], images=[[picture(64, 32)]], return_tensors="pt")
        _set_token_ids(config, processor, Counter(inputs["input_ids"][0].tolist()).most_common(1)[0][0])
        try:
            seeded_model(AutoModelForImageTextToText, copy.deepcopy(config), 0)(**inputs, use_cache=False)
        except (ValueError, RuntimeError) as error:
            failure = failure or error
            if any("seq" in name for name in inspect.signature(type(processor).__init__).parameters):
                continue
            break
        return config, processor
    raise failure


def _config(family):
    model_type = family.partition("/")[0]
    config_class, own = CONFIG_MAPPING[model_type], _CONFIGS.get(family, {})
    particular = _particular(model_type) | own
    particular["vision_config"] = _TOWER | particular.get("vision_config", {})
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    if "mrope_section" in inspect.getsource(module):
        particular["text_config"] = {"rope_parameters": _MROPE} | particular.get("text_config", {})
    return config_class(**copy.deepcopy(_shrunk(config_class, particular)))


def _set_token_ids(config, processor, feature_token):
    for name in [name for name in vars(config) if name.endswith("_token_id")]:
        known = (getattr(owner, name, None) for owner in (processor, processor.tokenizer))
        setattr(config, name, next((each for each in known if isinstance(each, int)), getattr(config, name)))
    config.image_token_id = feature_token


def _processor(model_type, config, tokens):
    model_type = _BORROWED.get(model_type, model_type)
    cls = _processor_class(_PROCESSORS.get(model_type) or PROCESSOR_MAPPING_NAMES[model_type])
    known = {
        "tokenizer": _tokenizer(inspect.getsource(cls)),
        "image_processor": _image_processor(model_type),
        "video_processor": VideoProcessorMixin(),
        "feature_extractor": FeatureExtractionMixin(),
        "patch_size": _PATCH,
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", "default"),
        "num_additional_image_tokens": int("clip" in getattr(getattr(config, "vision_config", None), "model_type", "")),
        "num_image_tokens": 16,
        **dict.fromkeys(("image_seq_len", "image_seq_length"), tokens),
    }
    parts = {name: known[name] for name in inspect.signature(cls.__init__).parameters if name in known}
    processor = taking_any_parts(cls)(**parts)
    processor.__class__ = cls
    processor.chat_template = _TEMPLATE.replace("IMAGE", processor.image_token)
    return processor


def _processor_class(name):
    """Pixtral's takes one function from a module that needs torchvision, and that has a twin for Pillow."""
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    home = "transformers.models.pixtral"
    twin = importlib.import_module(f"{home}.image_processing_pil_pixtral")
    with mock.patch.dict(sys.modules, {f"{home}.image_processing_pixtral": twin}):
        module = importlib.import_module(f"{home}.processing_pixtral")
    return sys.modules.setdefault(module.__name__, module).PixtralProcessor


def _image_processor(model_type):
    backends = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {})
    if "pil" not in backends:
        raise ImportError("it has no image processor for Pillow")
    cls = getattr(transformers, backends["pil"])
    settings = {name: value for name, value in _IMAGE_PROCESSORS.items() if getattr(cls, name, None) is not None}
    edges = dict(getattr(cls, "size", None) or {}).keys()
    if edges == {"shortest_edge", "longest_edge"}:  # which count pixels
        settings["size"] = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    elif edges:
        settings["size"] = {edge: _SIDE * (2 if edge == "longest_edge" else 1) for edge in edges}
    return cls(**settings)


def _tokenizer(source):
    """One token a character, two line ends as one, and each special token that the processor's code names."""
    named = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source))
    named -= {"pad_token", "eos_token", "bos_token", "unk_token", "convert_ids_to_token"}
    extra = {name: f"<{name}>" for name in sorted(named)}
    spelled = sorted(set(re.findall(r'"(<[^<>\s"{}]+>|\[[A-Z_]+\])"', source)))
    specials = list(dict.fromkeys(["<|pad|>", "<|im_start|>", "<|im_end|>", *extra.values(), *spelled]))
    letters = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ", "ĊĊ"]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(specials + letters)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    ends = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, **ends, extra_special_tokens=extra)
