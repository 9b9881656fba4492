import json
import os
import re
import socket
import subprocess

import pytest
from msgspec.structs import replace

from stoker.ipc.memory import MemoryUse
from stoker.ipc.sequences import EngineInfo
from stoker.launcher.summary import summarize
from tests.cli.test_flags import settings_for
from tests.support.scripted import ScriptedServer

ENGINE = EngineInfo(
    backend="cpu (avx2, 2 threads)",
    vocab_size=9,
    context_length=64,
    num_pages=8,
    page_size=16,
    num_slots=1,
    max_prefill_length=1,
)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(("host", "reached"), [("0.0.0.0", "127.0.0.1"), ("::", "[::1]")])
def test_the_curl_line_works_when_pasted_and_has_no_key(tmp_path, host, reached):
    if host == "::" and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    with ScriptedServer(tmp_path, "--host", host, "--api-key", "s3cret") as server:
        line = server.wait_for_log(r"curl .*\n")[0]
        environment = {"PATH": os.environ["PATH"], "API_KEY": "s3cret"}
        reply = json.loads(subprocess.check_output(line, shell=True, env=environment))
        assert reply["choices"][0]["message"]["content"] == " cat"
        assert f"ready on http://{reached}:{server.port}\n" in server.log
        assert "s3cret" not in server.log


def test_it_says_what_is_served():
    settings = settings_for("--tp-size 2 --dp-size 3 --served-model-name a\x1b[2J")
    sizes = {"free_bytes": 24e9, "weight_bytes": 16e9, "work_bytes": 2e8, "pool_bytes": 7e9}
    engine = replace(ENGINE, memory=MemoryUse(**sizes, max_context=99), slowdown="no driver")
    facts = re.findall(r"(?m)^  (\S.*?)  +(.*)", summarize(settings, engine, "http://h:1", True))
    assert dict(facts) == {
        "model": r"'a\x1b[2J'",
        "back end": "cpu (avx2, 2 threads), split over 2 ranks",
        "context": "64 tokens of 99: the KV pool holds no more",
        "KV pool": "128 tokens in each of 3 replicas",
        "prefill": "up to 1 tokens a step",
        "memory": "16.0 GB weights + 200 MB working memory + 7.0 GB KV pool, of 24.0 GB free "
        "for each rank",
        "WARNING": "no driver",
    }


def test_a_model_without_a_chat_template_is_offered_a_completion():
    summary = summarize(settings_for(""), ENGINE, "http://[::]:1", False)
    assert """curl 'http://[::1]:1/v1/completions' -d '{"prompt": """ in summary
