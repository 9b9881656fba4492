"""Runs the README's examples as they are written, but on a smaller model and a free port."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.cli.command import build_parser
from stoker.cli.plan import plan
from tests.support.markdown import README, code_blocks
from tests.support.server import ROOT, STOKER, Server

BIN = Path(sys.executable).parent
MAKE = ["make", "--directory", ROOT, "--old-file", "runtime", "PIP=false"]  # it is installed
NO_OUTER_MAKE = {"MAKEFLAGS": ""}
SMOL = re.compile(r"HuggingFaceTB/SmolLM2-\d+M-Instruct(?!\S)")
NAMES_A_MODEL = re.compile(r" (-m|--model|-hf) ")
NEEDS_GPUS = re.compile(r"--(gpu|tp-size|dp-size|device cuda)")
INSTALLS = re.compile(r"git clone|cd |pip install|(source|\.) \.venv/bin/activate")
SMALL_SERVER = "--ctx-size 192 --num-tokens 4096 --threads 1 --temp 0"
BRIEFLY = {  # the last of a repeated flag counts
    "chat": "-n 4",
    "parallel": "-ns 2 -n 2 -p Brief.",
    "bench": "--requests 2 --warmup 0 --prompt-tokens 48 --output-tokens 2 --seed 0",
}


def commands():
    """Each on one line, without its comment."""
    for block in code_blocks(README, "sh"):
        text = ""
        for line in block.replace("\\\n", "").splitlines():
            text = re.sub(r"(^|\s+)# .*", "", f"{text} {line}".strip())
            if text and text.count("'") % 2 == 0:
                yield text.replace(".venv/bin/stoker", "stoker")
                text = ""


def examples(pattern):
    found = [each for each in commands() if re.search(pattern, each)]
    return pytest.mark.parametrize("command", found, ids=[each[:60] for each in found])


KINDS = {
    "make": "^make ",
    "curl": "^curl ",
    "serve": "^stoker serve ",
    "plan": "^stoker plan ",
    "client": rf"(^|\| )stoker ({'|'.join(BRIEFLY)})\b",
}


@pytest.fixture(scope="module")
def served(smol_folder):
    settings = [f"BIN={BIN}", f"MODEL={smol_folder}", "PORT=0", f"FLAGS={SMALL_SERVER}"]
    command = ["sh", "-c", shlex.join(["exec", *map(str, MAKE), "serve", *settings]), "sh"]
    with Server(command=command, environment=NO_OUTER_MAKE) as server:
        yield server.wait_ready()


@pytest.fixture
def shell(served, tmp_path):
    def run(script):
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script.replace(":8000", f":{served.port}")],
            cwd=tmp_path,
            env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"},
            input="Hello",
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_no_example_is_left_out():
    patterns = [*KINDS.values(), INSTALLS]
    assert [c for c in commands() if not any(re.search(each, c) for each in patterns)] == []
    for pattern in KINDS.values():
        assert any(re.search(pattern, each) for each in commands()), pattern


@examples(KINDS["make"])
def test_make_knows_the_target(command):
    """`served` is `make serve` itself, and this test is part of `make test`."""
    dry_run = [*MAKE, "--dry-run", *shlex.split(command)[1:]]
    subprocess.run(dry_run, check=True, capture_output=True, env=os.environ | NO_OUTER_MAKE)


@examples(KINDS["curl"])
def test_curl(command, shell):
    assert shell(f'curl() {{ command curl --fail-with-body "$@"; }}; {command}').strip()


@pytest.mark.parametrize("code", code_blocks(README, "python"), ids=lambda code: code[:24])
def test_python(code, served, capsys):
    exec(code.replace(":8000", f":{served.port}"), {})
    assert capsys.readouterr().out.strip()


@examples(KINDS["serve"])
def test_serve(command, smol_folder, tmp_path, monkeypatch):
    flags = shlex.split(SMOL.sub(str(smol_folder), command))[2:]
    parsed = build_parser().parse_args(["serve", *flags])
    if parsed.model != str(smol_folder) or NEEDS_GPUS.search(command):
        return  # its flags are known, but what it needs is not here
    monkeypatch.chdir(tmp_path)
    for name in filter(None, [parsed.system_prompt_file, *parsed.api_key_file]):
        Path(name).write_text("Brief.")
    with Server("--host", "127.0.0.1", *SMALL_SERVER.split(), command=STOKER + flags) as server:
        assert server.wait_ready().request("/health")[0] == 200


@examples(KINDS["plan"])
def test_plan(command, smol_folder):
    flags = build_parser().parse_args(["plan", str(smol_folder), *shlex.split(command)[3:]])
    assert "context" in plan(flags)


@examples(KINDS["client"])
def test_client(command, shell, smol_folder):
    flags = BRIEFLY[re.search(KINDS["client"], command)[2]]
    if "shared-prefix" in command:
        flags += " --prefix-tokens 32"
    if NAMES_A_MODEL.search(command):
        assert SMOL.search(command), "only this model can be had wherever the tests run"
        flags += f" {SMALL_SERVER}"
    else:
        flags += " --url 127.0.0.1:8000"
    assert shell(f"{SMOL.sub(str(smol_folder), command)} {flags}").strip()
