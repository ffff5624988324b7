"""Runs a page's blocks in order, in one folder and one namespace."""

import contextlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import yaml

from axo_core import AxolotlTrainingArguments
from axo_core.cli import entry
from axo_core.cli.datasets import DataOptions
from axo_core.cli.job import CheckOptions
from axo_core.cli.settings import read_settings
from axo_core.loading.options import ModelOptions
from tests.pages.blocks import blocks, commands
from tests.pages.clone import make_clone, shrunk
from tests.pages.server import serving
from tests.paths import ROOT

LANGUAGES = ("python", "sh", "yaml", "json", "jsonl", "csv", "jinja", "text")
PROGRAMS = ("axo", "python", "torchrun", "accelerate", "cat", "cp", "echo", "head", "ls", "mkdir", "seq", "tail", "wc")
_OPTIONS = [CheckOptions, DataOptions, ModelOptions, AxolotlTrainingArguments]
_FOR_A_SHELL = re.compile(r"[|&;<>$*`]|^\w+=")  # outside quotes


def run_page(page, folder):
    """Run `page` in the empty `folder`, and return the names that its Python blocks have made."""
    found, script = blocks(page), ModuleType("__main__")
    make_clone(folder, page.read_text(encoding="utf-8"))
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ), contextlib.ExitStack() as servers:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setitem(sys.modules, "__main__", script)  # a checkpoint pickles the class of the arguments
        patch.setattr(sys, "argv", [page.name])
        for number, block in enumerate(found, 1):
            try:
                _run(block, vars(script), servers, later="".join(each.code for each in found[number:]))
            except BaseException as error:
                error.add_note(f"in the block at {block.where}")
                raise
    return vars(script)


def _run(block, names, servers, later):
    assert block.language in LANGUAGES, f"A block's language must be one of {', '.join(LANGUAGES)}."
    code = shrunk(block.code)
    is_used = block.title is not None and re.search(rf"\b{re.escape(Path(block.title).stem)}\b", later)
    if block.title:
        Path(block.title).parent.mkdir(parents=True, exist_ok=True)
        Path(block.title).write_text(code, encoding="utf-8")
    if block.language == "python":
        compiled = compile("\n" * block.line + code, block.page, "exec")
        assert is_used or not block.title, f"No later block uses {block.title}, so nothing would run it."
        if not block.title and not block.needs:
            exec(compiled, names)
    elif block.language == "sh":
        for command in commands(code):
            if block.needs:
                _check_keys(command)
            elif command.startswith("transformers serve "):
                servers.enter_context(serving(shlex.split(command), _environment()))
            else:
                _run_command(command)
    elif block.language == "yaml":
        yaml.safe_load(code)
        if not is_used:
            Path(".block.yaml").write_text(code, encoding="utf-8")
            read_settings([".block.yaml"], _OPTIONS)
    elif block.language in ("json", "jsonl"):
        for record in code.splitlines() if block.language == "jsonl" else [code]:
            json.loads(record)


def _check_keys(command):
    """What can be checked of a command that is not run: the config and the flags of `axo train`."""
    training = re.search(r"\baxo(?:_core)? train (.*)", command)
    if training:
        read_settings(shlex.split(training[1], comments=True), _OPTIONS)


def _run_command(command):
    """`axo` and a script run in this process, which saves importing torch for each, unless they need a shell."""
    words = shlex.split(command, comments=True)
    program = next(word for word in words if not re.match(r"\w+=", word))
    if words[:2] == ["pip", "install"]:
        return _check_extras(command)
    assert program in PROGRAMS, f"The tests do not run {program}. Begin the block with what it needs."
    bare = re.sub(r"'[^']*'|\"[^\"]*\"| #.*", "", command)
    output = words[-1] if words[-2:-1] == [">"] else None
    needs_shell = _FOR_A_SHELL.search(bare.replace(">", "", 1) if output else bare)
    is_script = program == "python" and words[1].endswith(".py")
    if needs_shell or not (program == "axo" or is_script):
        status = _in_a_shell(command)
    else:
        with open(output, "w", encoding="utf-8") if output else contextlib.nullcontext(sys.stdout) as out:
            argv = words[1:-2] if output else words[1:]
            with contextlib.redirect_stdout(out), open(os.devnull) as nothing, mock.patch("sys.stdin", nothing):
                status = _script(argv) if is_script else entry.run(argv)
    assert status == 0, f"`{command}` ended with status {status}."
    return None


def _check_extras(command):
    """The tests install nothing. Their environment has the extras already."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extras in re.findall(r"\.\[(.*?)\]", command):
        assert set(extras.split(",")) <= declared.keys(), f"`{command}` names an extra that pyproject.toml lacks."


def _script(argv):
    with mock.patch("sys.argv", argv), mock.patch("sys.path", [str(Path(argv[0]).resolve().parent), *sys.path]):
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0
    return 0


def _environment():
    return os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",  # the command `transformers` would ask PyPI, even when offline
    }


def _in_a_shell(command):
    argv = ["bash", "-e", "-o", "pipefail", "-c", command]
    return subprocess.run(argv, env=_environment(), stdin=subprocess.DEVNULL, timeout=300, check=False).returncode
