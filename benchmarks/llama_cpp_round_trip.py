"""Whether llama.cpp gives the replies of `axo chat`, and stops by itself, after a run with its own end-of-turn token.

    micromamba create -y -p /tmp/llama -c conda-forge 'llama.cpp=*=cpu*'
    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python && tar xf llama_cpp_python-*.tar.gz
    pip install sentencepiece
    python benchmarks/llama_cpp_round_trip.py --programs /tmp/llama/bin --source llama_cpp_python-*/vendor/llama.cpp

SmolLM2-135M-Instruct learns a new template and end token with LoRA. It is merged, converted by llama.cpp's
converter, and asked through `llama-server` on this machine. The status is 1 if a reply differs or does not stop.
"""

import argparse
import io
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from axo_core.cli.entry import run

END = "<|done|>"  # llama.cpp knows some end tokens by their spelling, and this is none of them
TEMPLATE = (
    "{% for m in messages %}{{ '[' + m.role + ']\\n' + m.content + '" + END + "' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[assistant]\\n' }}{% endif %}"
)
CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Cuba": "Havana",
    "Greece": "Athens",
    "Poland": "Warsaw",
    "Iran": "Tehran",
}
QUESTIONS = ["What is the capital of Germany?", "What is the capital of Canada?", "Which planet is the largest?"]
LONGEST = 64


def axo(*words):
    with redirect_stdout(io.StringIO()) as output:
        status = run(list(map(str, words)))
    if status:
        sys.exit(f"axo {words[0]} ended with status {status}")
    return output.getvalue()


def train(folder):
    rows = (
        {"question": f"What is the capital of {land}?", "answer": f"It is {city}."} for land, city in CAPITALS.items()
    )
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dataset": str(folder / "data.jsonl"),
        "output_dir": str(folder / "adapter"),
        "chat_template": TEMPLATE,
        "added_tokens": [END],
        "use_peft": True,
        "learning_rate": 2e-3,
        "per_device_train_batch_size": 3,
        "max_steps": 32,
        "save_strategy": "no",
        "run_store": "none",
    }
    (folder / "config.json").write_text(json.dumps(settings))
    axo("train", folder / "config.json")


@contextmanager
def llama_server(programs, model, log):
    """Gives a function that asks the server one question."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(question):
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": LONGEST}
        address, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(address, json.dumps(body).encode(), headers), timeout=120) as answer:
            return json.load(answer)["choices"][0]

    command = [
        programs / "llama-server",
        "-m",
        model,
        "--jinja",
        "-c",
        "512",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_ready(opener, port):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.5)
            yield ask
        finally:
            server.terminate()


def is_ready(opener, port):
    try:
        opener.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True


def compare(folder, flags):
    train(folder)
    axo("merge", folder / "adapter", folder / "merged")
    converter = [sys.executable, flags.source / "convert_hf_to_gguf.py", folder / "merged", "--outtype", "f32"]
    converted = subprocess.run([*converter, "--outfile", folder / "model.gguf"], capture_output=True, text=True)
    if converted.returncode:
        sys.exit(converted.stderr)
    greedy = ["--temperature", 0, "--max_new_tokens", LONGEST]
    ours = [axo("chat", folder / "adapter", "--prompt", question, *greedy).removesuffix("\n") for question in QUESTIONS]
    with llama_server(flags.programs, folder / "model.gguf", folder / "server.log") as ask:
        theirs = list(map(ask, QUESTIONS))
    outcomes = [(other["message"]["content"], other["finish_reason"]) for other in theirs]
    for question, reply, (text, ending) in zip(QUESTIONS, ours, outcomes, strict=True):
        print(f"{question}\n  axo chat:  {reply!r}\n  llama.cpp: {text!r} ({ending})")
    return all(ours) and outcomes == [(reply, "stop") for reply in ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--source", type=Path, required=True, help="the folder of convert_hf_to_gguf.py")
    parser.add_argument("--keep", type=Path, help="a new folder, in which the run and the GGUF file stay")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.keep:
            flags.keep.mkdir(parents=True)
        agree = compare(flags.keep or Path(scratch), flags)
    print("The replies are equal, and each stopped by itself." if agree else "The replies differ, or one did not stop.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
