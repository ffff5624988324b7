"""A tiny random model of a family that sees images, with its own processor at a tiny resolution."""

import copy
import functools
import inspect
import re
import string
from collections import Counter

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, FeatureExtractionMixin, PreTrainedTokenizerFast
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.video_processing_utils import VideoProcessorMixin

from axo_core.loading.processor import processor_class, taking_any_parts
from tests.sweep import image_settings as own
from tests.sweep.families import _particular, _shrunk, seeded_model
from tests.sweep.image_settings import PATCH, SIDE

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '(IMAGE)' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"patch_size": PATCH, "initializer_range": 0.1}
_IMAGE_PROCESSORS = {
    "patch_size": PATCH,
    "crop_size": {"height": SIDE, "width": SIDE},
    "max_image_size": {"longest_edge": SIDE},
    "max_patches": 4,
    "max_soft_tokens": 70,
    "pooling_kernel_size": 2,
    **own.GRIDS,
}
FAMILIES = sorted([*MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "chameleon/completion", "gemma4/large"])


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
        processor = family_processor(family, config, tokens)
        text = f"a({_image_text(_model_type(family), processor)})b"
        inputs = processor(text=[text], images=[picture(64, 32)], return_tensors="pt")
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
    config_class, particular = CONFIG_MAPPING[model_type], _particular(model_type) | own.CONFIGS.get(family, {})
    particular["vision_config"] = _TOWER | particular.get("vision_config", {})
    module = inspect.getmodule(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class])
    if "mrope_section" in inspect.getsource(module):
        particular["text_config"] = {"rope_parameters": own.MROPE} | particular.get("text_config", {})
    return config_class(**copy.deepcopy(_shrunk(config_class, particular)))


def _set_token_ids(config, processor, feature_token):
    for name in [name for name in vars(config) if name.endswith("_token_id")]:
        known = (getattr(owner, name, None) for owner in (processor, processor.tokenizer))
        setattr(config, name, next((each for each in known if isinstance(each, int)), getattr(config, name)))
    config.image_token_id = feature_token
    if hasattr(config, "newline_id"):
        (config.newline_id,) = processor.tokenizer.encode("\n")


def family_processor(family, config=None, tokens=4):
    """Without a config it may not suit the model, and still shows what the family's processor does to a text."""
    model_type = _model_type(family)
    cls = processor_class(own.PROCESSOR_CLASSES.get(model_type) or PROCESSOR_MAPPING_NAMES[model_type])
    theirs = next(each for each in cls.__mro__ if each.__module__.startswith("transformers."))
    tokenizer = _tokenizer(model_type, inspect.getsource(theirs))
    video_processor = VideoProcessorMixin()
    vars(video_processor).update(slice_mode=False, downsample_mode="16x", font="")
    known = {
        "tokenizer": tokenizer,
        "qformer_tokenizer": tokenizer,
        "image_processor": _image_processor(model_type),
        "video_processor": video_processor,
        "feature_extractor": FeatureExtractionMixin(),
        "patch_size": PATCH,
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", "default"),
        "num_additional_image_tokens": int("clip" in getattr(getattr(config, "vision_config", None), "model_type", "")),
        "num_image_tokens": 16,
        **dict.fromkeys(("image_seq_len", "image_seq_length"), tokens),
    }
    parts = {name: known[name] for name in inspect.signature(cls.__init__).parameters if name in known}
    processor = taking_any_parts(cls)(**parts)
    processor.__class__ = cls
    vars(processor).update(own.PROCESSORS.get(family, {}))
    processor.chat_template = _TEMPLATE.replace("IMAGE", _image_text(model_type, processor))
    return processor


def has_pillow_processor(family):
    return "pil" in IMAGE_PROCESSOR_MAPPING_NAMES[_model_type(family)]


def _model_type(family):
    """Of its processor."""
    model_type = family.partition("/")[0]
    return own.BORROWED.get(model_type, model_type)


def _image_text(model_type, processor):
    start, end = own.FRAMES.get(model_type, ("", ""))
    token = getattr(processor, "image_placeholder_token", getattr(processor, "image_token", "<image>"))
    return f"{start}{token}{end}"


def _image_processor(model_type):
    cls = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[model_type]["pil"])
    settings = {name: value for name, value in _IMAGE_PROCESSORS.items() if getattr(cls, name, None) is not None}
    edges = dict(getattr(cls, "size", None) or {}).keys()
    if edges == {"shortest_edge", "longest_edge"}:  # which count pixels
        settings["size"] = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    elif edges:
        settings["size"] = {edge: SIDE * (2 if edge == "longest_edge" else 1) for edge in edges}
    return cls(**settings | own.IMAGE_PROCESSORS.get(model_type, {}))


def _tokenizer(model_type, source):
    """One token a character, two line ends as one, and each special token that the processor's code names."""
    named = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source))
    named -= {
        "pad_token",
        "eos_token",
        "bos_token",
        "unk_token",
        "sep_token",
        "add_bos_token",
        "add_eos_token",
        "convert_ids_to_token",
    }
    extra = {name: f"<{name}>" for name in sorted(named)}
    spelled = sorted(set(re.findall(r'"(<[^<>\s"{}]+>|\[[A-Z_]+\])"', source)))
    first = ["<|pad|>", "<|im_start|>", "<|im_end|>", *own.TOKENS.get(model_type, ())]
    specials = list(dict.fromkeys([*first, *extra.values(), *spelled]))
    letters = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ", "ĊĊ"]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(specials + letters)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    settings = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>", "extra_special_tokens": extra}
    return PreTrainedTokenizerFast(tokenizer_object=core, **settings | own.TOKENIZERS.get(model_type, {}))
