"""`axo chat`: talks to a run's result, with its own template and stop tokens."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, SupportsInt

from axo_core.cli.run_config import read_run_config, trained_model
from axo_core.options import OptionValues

# What could drive a terminal, or reorder its text. Tabs, line ends and the joiners inside emoji are a reply's own.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="axo chat",
        description="Talk to a run's result. Ctrl-D or Ctrl-C ends the conversation. Unset sampling options are the "
        "model's own, and --temperature 0 is greedy.",
    )
    parser.add_argument("run", metavar="RUN", help="a run's output_dir, a checkpoint, an adapter or a model")
    parser.add_argument("--prompt", metavar="TEXT", help="print one reply to this, and nothing else")
    parser.add_argument("--image", action="append", metavar="FILE", help="show this with the first prompt; repeatable")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--max_new_tokens", type=int, default=1024, metavar="N", help="the longest reply [1024]")
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name}", type=kind, metavar="N", help="as in transformers' generate")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampled replies repeatable")
    parser.add_argument("--model_name_or_path", metavar="BASE", help="an adapter's base model, if it has moved")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code in the model's repository")
    flags = parser.parse_args(argv)
    if flags.max_new_tokens < 1 or not (flags.temperature or 0) >= 0:
        raise ValueError("--max_new_tokens must be 1 or more, and --temperature 0 or more.")
    with redirect_stdout(sys.stderr):
        source = trained_model(flags.run)
        if flags.model_name_or_path and "adapter_path" not in source:
            raise ValueError(f"--model_name_or_path names an adapter's base model, but {flags.run} is a whole model.")
        conversation = _Conversation(flags, source)
    if flags.prompt is not None:
        conversation.reply(flags.prompt)
        return
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return
        if line.strip():
            conversation.reply(line)


class _Conversation:
    def __init__(self, flags: argparse.Namespace, source: OptionValues) -> None:
        # Imported here, so that --help and a wrong path do not wait for torch.
        from transformers import set_seed

        from axo_core.data.media.files import image_file
        from axo_core.data.media.processor import ImageReader
        from axo_core.loading.inference import load_for_inference
        from axo_core.loading.options import ModelOptions
        from axo_core.loading.processor import load_processor

        base: OptionValues = {"model_name_or_path": flags.model_name_or_path}
        settings = (read_run_config(Path(flags.run).expanduser()) or {}).get("settings", {})
        options = ModelOptions(**base | source, trust_remote_code=flags.trust_remote_code)
        options.processor_kwargs = settings.get("processor_kwargs")
        with TemporaryDirectory() as store:
            self.images = [image_file(name, Path(), Path(store)).pixels() for name in flags.image or ()]
        self.model, self.tokenizer = load_for_inference(options)
        self.reader = ImageReader(load_processor(options, self.tokenizer)) if self.images else None
        self.variables = settings.get("chat_template_kwargs") or {}
        self.messages = [{"role": "system", "content": flags.system}] if flags.system else []
        self.longest = flags.max_new_tokens
        self.sampling = {name: value for name, value in vars(flags).items() if name in _SAMPLING and value is not None}
        if flags.temperature == 0:
            self.sampling |= {"do_sample": False, "temperature": None, "top_p": None, "top_k": None, "min_p": None}
        elif self.sampling.keys() - {"repetition_penalty"}:
            self.sampling["do_sample"] = True
        if flags.seed is not None:
            set_seed(flags.seed)

    def reply(self, text: str) -> None:
        from transformers import TextStreamer

        from axo_core.data.chat.template import Template, resolve_template
        from axo_core.data.media.marks import image_mark
        from axo_core.loading.tokenizer import stop_tokens_of
        from axo_core.model.structure import context_length

        is_first = not any(message["role"] == "user" for message in self.messages)
        self.messages.append({"role": "user", "content": image_mark() * len(self.images) * is_first + text})
        prompt = Template(self.tokenizer, resolve_template(self.tokenizer), self.variables).render(
            self.messages, None, True
        )
        if self.reader is None:
            inputs: Any = self.tokenizer(
                prompt, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt"
            )
        else:
            inputs = self.reader.sample(prompt, self.images).to(self.model.dtype)
        limit = context_length(self.model.config) or sys.maxsize
        room = limit - inputs["input_ids"].shape[1]
        if room < 1:
            raise ValueError(f"The conversation has outgrown the model's {limit:,} tokens. Start a new one.")
        stops, parts = stop_tokens_of(self.model.generation_config), []

        class Streamer(TextStreamer):
            def put(self, value: SupportsInt) -> None:
                if self.next_tokens_are_prompt or int(value) not in stops:
                    super().put(value)  # type: ignore[no-untyped-call]

            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                parts.append(text)
                print(
                    _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text), end="\n" if stream_end else "", flush=True
                )

        streamer = Streamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.model.generate(
            **inputs.to(self.model.device), max_new_tokens=min(room, self.longest), streamer=streamer, **self.sampling
        )
        self.messages.append({"role": "assistant", "content": "".join(parts)})
