"""Workers die or stall, in real processes, and the server goes on."""

import json
import operator
import re
import signal

import psutil
import pytest

from stoker.ipc.calls import KeepRecords
from tests.support.scripted import ScriptedServer
from tests.support.scripted_scheduler import FATAL_ENDING
from tests.support.server import frames, is_gone, wait_until

WORKERS = ["scheduler", "tokenizer-0", "detokenizer"]
STREAM = {"prompt": "The", "max_tokens": 30, "stream": True}
TEXT = " red blue moon" * 10


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def shared(folder):
    (folder / "system.txt").write_text("The red cat " * 12)
    flags = ["--max-restarts", 100, "--stall-timeout", 2, "--sse-ping-interval", 1]
    with ScriptedServer(folder, *flags, "--system-prompt-file", folder / "system.txt") as server:
        yield server.wait_ready()
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared):
    shared.say(" red blue moon", seconds_a_step=0.01)
    yield shared
    wait_until(lambda: shared.request("/health")[0] == 200)


def hold_up_loading(folder, for_ever):
    (folder / "loads_for_ever").write_text(json.dumps(for_ever))


def text_of_stream(chunks):
    *chunks, done = chunks
    assert done == "[DONE]"
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def body_of(connection):
    response = connection.getresponse()
    return response.status, json.load(response)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def pins(server):
    return {pin["name"]: pin for pin in server.request("/v1/prompts")[1]["data"]}


def held_by_parent(server):
    parent = psutil.Process(server.process.pid)
    num_files = len(list(server.temp.rglob("*")))
    return parent.num_fds(), parent.num_threads(), len(parent.children(recursive=True)), num_files


def test_a_stream_outlives_every_worker_and_nothing_leaks(server):
    server.complete("The")
    for name in WORKERS:
        with server.connect("/v1/completions", STREAM) as connection:
            chunks = frames(connection.getresponse())
            first = next(chunks)
            server.replace(name)
            assert text_of_stream([first, *chunks]) == TEXT
        assert f"the {name} process was ended by signal 9" in server.log
    assert server.request("/v1/stats")[1]["recovery"]["restarts_total"] == len(WORKERS)
    before = held_by_parent(server)
    for name in WORKERS:
        server.replace(name)
    server.complete("The")
    wait_until(lambda: all(map(operator.le, held_by_parent(server), before)), 20)


def test_new_work_waits_with_pings_while_health_is_503_even_through_a_second_death(server, folder):
    hold_up_loading(folder, True)
    server.workers()["scheduler"].kill()
    wait_until(lambda: server.request("/health")[0] == 503)
    assert server.request("/health")[1]["error"]["code"] == "recovering"
    with (
        server.connect("/v1/completions", STREAM) as streamed,
        server.connect("/v1/prompts") as listing,
    ):
        response = streamed.getresponse()
        assert response.readline() == b":\n"
        loading = wait_until(lambda: server.workers().get("scheduler"))
        hold_up_loading(folder, False)
        loading.kill()
        assert text_of_stream(frames(response)) == TEXT
        assert body_of(listing)[0] == 200


def test_the_system_prompt_and_the_pins_come_back_without_a_cache_folder(server):
    server.say(" red")
    chat = [{"role": "user", "content": "moon"}]
    num_system_tokens = cached_tokens(server.chat(chat, max_tokens=1))
    assert num_system_tokens > 30
    server.post("/v1/prompts", {"name": "kept", "prompt": [301] * 40, "ttl": 1000})
    server.post("/v1/prompts", {"name": "dropped", "prompt": [302] * 40})
    server.request("/v1/prompts/dropped", method="DELETE")
    before = pins(server)
    server.replace("scheduler")
    wait_until(lambda: pins(server)["kept"]["tier"] == "memory")
    assert pins(server) == before
    assert cached_tokens(server.complete([301] * 50, max_tokens=1)) == 40
    assert cached_tokens(server.chat(chat, max_tokens=1)) == num_system_tokens


@pytest.mark.parametrize("stopped", [["scheduler"], ["tokenizer-0", "detokenizer"]])
def test_stopped_workers_and_no_others_are_replaced_once_they_have_work(server, stopped):
    workers = server.workers()
    for name in stopped:
        workers[name].send_signal(signal.SIGSTOP)
    with (
        server.connect("/v1/completions", STREAM) as connection,
        server.connect("/v1/completions", {"prompt": [300], "max_tokens": 30}) as untokenized,
    ):
        wait_until(lambda: server.request("/health")[0] == 503)
        assert body_of(untokenized)[1]["choices"][0]["text"] == TEXT
        assert text_of_stream(frames(connection.getresponse())) == TEXT
    for name in stopped:
        assert f"the {name} process made no progress within --stall-timeout (2 s)" in server.log
    assert [name for name in WORKERS if is_gone(workers[name])] == stopped


def test_a_prefill_longer_than_the_stall_timeout_is_no_stall(tmp_path):
    flags = ["--stall-timeout", 1, "--max-restarts", 0, "--max-seq-len-override", 4096]
    with ScriptedServer(tmp_path, *flags) as server:
        server.wait_ready().say(" cat", seconds_a_step=0.15)
        # A pin's prefill sends the frontend no token, and takes at least 10 steps.
        assert (
            server.post("/v1/prompts", {"name": "long", "prompt": [300] * 2500})["tokens"] == 2500
        )


def test_a_replicas_ranks_restart_together_while_the_other_carries_on(tmp_path):
    with ScriptedServer(tmp_path, "--dp-size", 2, "--tp-size", 2) as server:
        workers = server.wait_ready().workers()
        server.say(" red blue moon", seconds_a_step=0.01)
        with server.connect("/v1/completions", STREAM | {"n": 12}) as connection:
            chunks = frames(connection.getresponse())
            first = next(chunks)
            hold_up_loading(tmp_path, True)
            workers["replica-0-rank-1"].kill()
            assert sorted(text_of_stream([first, *chunks])) == sorted(TEXT * 12)
        assert server.complete("The", max_tokens=30)["choices"][0]["text"] == TEXT
        status, health = server.request("/health")
        assert (status, health["status"], health["restarting"]) == (200, "degraded", ["replica-0"])
        gone = sorted(name for name, worker in workers.items() if is_gone(worker))
        assert gone == ["replica-0-rank-0", "replica-0-rank-1"]


def test_when_the_restarts_are_used_up_open_requests_fail_and_the_worker_is_named(tmp_path):
    with ScriptedServer(tmp_path, "--max-restarts", 1) as server:
        server.wait_ready().replace("tokenizer-0")
        server.say(" cat", seconds_a_step=0.1)
        workers, endless = server.workers(), {"prompt": "The", "max_tokens": 500}
        with (
            server.connect("/v1/completions", endless) as buffered,
            server.connect("/v1/completions", endless | {"stream": True}) as streamed,
        ):
            wait_until(lambda: len(server.received()) == 2)
            workers["scheduler"].kill()
            assert "scheduler" in list(frames(streamed.getresponse()))[-1]["error"]["message"]
            assert buffered.getresponse().status == 503
        assert server.process.wait(20) == 1
        last_line = server.log.splitlines()[-1]
        assert last_line.startswith("stoker: error: the scheduler process was ended by signal 9")
        assert last_line.endswith("--max-restarts (1) were used up within 600 s")
        assert all(map(is_gone, workers.values()))
        assert list(server.temp.glob("stoker-*")) == []


def test_a_worker_that_can_no_longer_start_ends_the_server_with_the_reason(tmp_path):
    with ScriptedServer(tmp_path, "--max-restarts", 2) as server:
        scheduler = server.wait_ready().workers()["scheduler"]
        (tmp_path / "script").unlink()
        scheduler.kill()
        status, reply = server.request("/v1/completions", STREAM | {"stream": False})
        assert (status, server.process.wait(20)) == (503, 1)
        for line in (reply["error"]["message"], server.log.splitlines()[-1]):
            assert re.search(r"scheduler .*has no script.* have failed in a row", line)


def test_a_replica_that_cannot_restart_leaves_the_other_serving_and_able_to_restart(tmp_path):
    with ScriptedServer(tmp_path, "--dp-size", 2, "--max-restarts", 1) as server:
        first, second = sorted(name for name in server.wait_ready().workers() if "replica" in name)
        (tmp_path / "script").unlink()
        server.workers()[first].kill()
        server.wait_for_log("restarting replica-0")
        with server.connect("/v1/prompts/none", method="DELETE") as waiting:
            server.wait_for_log("Serving without replica-0")
            assert body_of(waiting)[0] == 404
        server.say(" cat</s>")
        status, health = server.request("/health")
        assert (status, health["status"], health["given_up"]) == (200, "degraded", ["replica-0"])
        server.post("/v1/prompts", {"name": "kept", "prompt": [301] * 40})
        server.replace(second)
        assert server.complete("The")["choices"][0]["text"] == " cat"
        assert list(pins(server)) == ["kept"]
        assert len(server.received(KeepRecords)) == 2
        server.workers()[second].kill()
        assert server.process.wait(20) == 1


def test_a_scheduler_that_crashes_on_everything_ends_the_server_and_blames_no_request(tmp_path):
    with ScriptedServer(tmp_path, "--max-restarts", 1) as server:
        server.wait_ready()
        (tmp_path / "is_broken").touch()
        status, reply = server.request("/v1/completions", {"prompt": "The"})
        assert (status, server.process.wait(20)) == (503, 1)
        assert "have failed in a row" in reply["error"]["message"]


@pytest.mark.slow
def test_one_tenants_fatal_prompts_neither_end_the_server_nor_keep_it_restarting(tmp_path):
    with ScriptedServer(tmp_path, "--max-restarts", 1, "--api-key", "a,b") as server:
        mallory, bob = (server.wait_ready().sending({"x-api-key": key}) for key in "ab")
        bob.complete("The")
        bodies = [{"prompt": [300 + number, *FATAL_ENDING]} for number in range(5)]
        statuses = [mallory.request("/v1/completions", body)[0] for body in bodies]
        assert statuses == [500, 500, 429, 429, 429]
        assert bob.complete("The")["choices"][0]["text"] == " cat"
        assert bob.request("/v1/stats")[1]["recovery"]["restarts_total"] == 8
