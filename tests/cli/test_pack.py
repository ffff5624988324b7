import json
import re
import sys

import pytest

from axo_core import main
from axo_core.cli.entry import run


@pytest.fixture
def report(base, capsys):
    def report(*words, status=0):
        assert run(["pack", *map(str, words), "--model_name_or_path", str(base)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return report


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def table(output):
    rows = re.findall(r"^ +(\d+) +(\d+) \(\S+\) +(\d+) \(\S+\) +(\d+) +(\S+)% +(\d+) +(\S+)%$", output, re.MULTILINE)
    return {int(row[0]): [float(cell) for cell in row[1:]] for row in rows}


def test_the_histogram_and_what_each_capacity_cuts(report, tmp_path):
    rows = [{"input_ids": [5] * n, "labels": [-100, -100] + [5] * (n - 2)} for n in [4, 4, 4, 4, 8, 16]]
    words = [write(tmp_path / "rows.jsonl", rows), "--per_device_train_batch_size", 6, "--capacities", 4, 8]
    output = report(*words, "--max_seq_length", 16)
    assert "6 samples: shortest 4, median 4, 90% 16, 99% 16, longest 16" in output
    assert [int(count) for count in re.findall(r"# +(\d+)$", output, re.MULTILINE)] == [4, 1, 1]
    assert table(output) == {4: [2, 24, 1, 66.7, 1, 100], 8: [1, 16, 1, 50, 1, 60], 16: [0, 0, 1, 41.7, 1, 41.7]}
    assert table(report(*words, "--excess_length_strategy", "truncate"))[4] == [2, 16, 1, 100, 1, 100]


def test_plain_text_is_split(report, tmp_path):
    output = report(write(tmp_path / "text.jsonl", [{"text": "a" * 63}]), "--max_seq_length", 16)
    assert "excess_length_strategy=split" in output
    assert table(output)[16][:2] == [1, 0]
    assert "training has 4 samples" in output


@pytest.mark.parametrize(
    "more",
    [
        "per_device_train_batch_size: 2\n",
        "per_device_train_batch_size: 2\nmultipack_real_batches: true\n"
        "gradient_accumulation_steps: 2\neval_fraction: 0.2\n",
        "per_device_train_batch_size: 3\ncurriculum_sampling: true\ndataloader_drop_last: true\n",
    ],
)
def test_a_config_takes_the_steps_that_were_reported(report, base, chat, tmp_path, more):
    config = tmp_path / "config.yaml"
    config.write_text(f"dataset: {chat}\nmax_seq_length: 36\nnum_train_epochs: 1\nsave_strategy: 'no'\n{more}")
    steps = re.search(r"(\d+) steps? an epoch packed .* against (\d+) padded", report(config)).groups()
    words = [config, "--model_name_or_path", base, "--output_dir"]
    packed, padded = ["--sample_packing"], ["--multipack_real_batches", "false"]
    trainers = [main(argv=[*words, tmp_path / str(n), *flags]) for n, flags in enumerate([packed, padded])]
    assert [trainer.state.global_step for trainer in trainers] == list(map(int, steps))


def test_show_marks_the_trained_tokens_and_keeps_text_as_text(report, tmp_path, monkeypatch):
    data = write(tmp_path / "chat.jsonl", [{"question": "\x1b[2Jé?", "answer": "ü [b]"}] * 3)
    output = report(data, "--show", 2)
    assert output.count("user\n\\x1b[2Jé?<|im_end|>\n<|im_start|>assistant\n[[ü [b]<|im_end|>]]") == 2
    assert "\x1b" not in output
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert report(data, "--show", 9).count("\x1b[1;32mü [b]<|im_end|>\x1b[0m") == 3


def test_both_sides_of_a_pair_are_shown(report, tmp_path):
    output = report(write(tmp_path / "pairs.jsonl", [{"prompt": "Hi", "chosen": "yes", "rejected": "no"}]), "--show", 1)
    assert re.search(r"1 pair, .*\(chosen\).*\[\[yes.*\(rejected\).*\[\[no", output, re.DOTALL)


def test_a_scalar_head_trains_no_token(report, tmp_path):
    texts = write(tmp_path / "texts.jsonl", [{"text": "Fine", "label": "good"}, {"text": "Poor", "label": "\x1bbad"}])
    output = report(texts, "--objective", "classify", "--show", 2)
    assert re.search(r"Sample 0 \(label good\): \d+ tokens\n.*Fine\n\nSample 1 \(label \\x1bbad\)", output)
    pairs = write(tmp_path / "pairs.jsonl", [{"prompt": "Hi", "chosen": "yes", "rejected": "no"}])
    output += report(pairs, "--objective", "reward", "--show", 1)
    assert "Sample 0 (rejected)" in output
    assert "[[" not in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ranks", 0], "--ranks must be at least 1"),
        (["--device_memory", 0], "size in GiB"),
        (["--show", -1], "cannot be negative"),
        (["--capacities", 0], "each 2 or more"),
        (["--max_seq_length", 0], "max_seq_length must be at least 2"),
        (["--max_seq_lenght", 8], "max_seq_length"),
        (["--max_seq_length", 4], "Raise max_seq_length"),
    ],
)
def test_mistakes_get_a_message(report, chat, words, message):
    assert message in report(chat, *words, status=2)


def test_missing_data_is_named(report):
    assert "No data is named" in report(status=2)
    assert "nowhere.jsonl" in report("nowhere.jsonl", status=2)


@pytest.mark.parametrize("verb", ["pack", "eval"])
def test_a_config_that_names_the_exactness_check_is_accepted(base, chat, tmp_path, verb):
    (tmp_path / "config.yaml").write_text(f"model_name_or_path: {base}\ndataset: {chat}\ncheck_exactness: false")
    assert run([verb, str(tmp_path / "config.yaml")]) == 0


def test_one_of_a_kind_is_not_a_plural(report, tmp_path):
    output = report(write(tmp_path / "one.jsonl", [{"question": "Hi", "answer": "ok"}]))
    assert re.findall(r"\b1 (sample|step|rank)\b(?!\()", output) == ["sample", "rank", "sample", "step", "step"]
