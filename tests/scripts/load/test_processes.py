import asyncio
import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.server import STOKER, is_gone, wait_until


@contextlib.contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([STOKER[0], *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt_at_sixth_request(mock, *arguments):
    mock.from_request(6, lambda *_: asyncio.Event().wait())
    with started(*arguments, "--url", mock.url) as process:
        wait_until(lambda: len(mock.bodies) == 6)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert process.returncode == 130
    assert "Traceback" not in errors
    return output


def test_ctrl_c_in_bench_reports_what_had_finished(mock, tmp_path):
    path = tmp_path / "results.json"
    assert "3 completed" in interrupt_at_sixth_request(mock, "bench", "--warmup", 0, "--json", path)
    results = json.loads(path.read_text())
    [level] = results["levels"]
    assert (results["interrupted"], level["failed"], level["unfinished"]) == (True, 0, 1)


def test_ctrl_c_in_parallel_reports_what_had_finished(mock):
    assert "5 completed" in interrupt_at_sixth_request(mock, "parallel", "-np", 1)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_its_own_server_wants_the_tools_key_and_never_outlives_it(smol_folder, ending):
    flags = "-np 1 -ns 9999 -n 2 -p Brief. --num-tokens 512 --threads 1 --api-key s3cret"
    with started("parallel", "-m", smol_folder, *flags.split()) as process:
        assert any(line.startswith("Answer:") for line in process.stdout)
        family = psutil.Process(process.pid).children(recursive=True)
        assert not any("s3cret" in " ".join(each.cmdline()) for each in family)
        address = re.search(r"http://(\S+)", process.stderr.readline())[1]
        with contextlib.closing(http.client.HTTPConnection(address)) as stranger:
            stranger.request("GET", "/v1/models")
            assert stranger.getresponse().status == 401
        process.send_signal(ending)
        errors = process.stderr.read()
        process.communicate()
    assert "KV pool   512 tokens" in errors
    assert family
    wait_until(lambda: all(map(is_gone, family)))


def test_a_server_that_cannot_start_says_why(tmp_path):
    with started("parallel", "-m", tmp_path / "absent") as process:
        _, errors = process.communicate()
    assert process.returncode == 1
    assert errors.endswith(f"did not start: the folder {tmp_path}/absent does not exist\n")


def test_the_server_imports_nothing_of_the_load_tools():
    code = "import sys, stoker.cli.command as c; c.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"rich", "stoker.scripts.load"} & set(modules)
