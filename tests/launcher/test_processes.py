"""How the server's processes start and end."""

import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.scripted import ScriptedServer
from tests.support.server import Server, frames, is_gone, wait_until

ENDLESS = {"prompt": "The", "max_tokens": 500}
WORKERS = ["scheduler", "tokenizer-0", "detokenizer"]


def assert_nothing_is_left(server, workers):
    assert sorted(workers) == sorted(WORKERS)
    wait_until(lambda: all(map(is_gone, workers.values())), seconds=20)
    assert list(server.temp.glob("stoker-*")) == []
    assert "Traceback" not in server.log


def test_the_port_answers_503_with_the_phase_while_loading(tmp_path):
    with ScriptedServer(tmp_path, loads_for_ever=True) as server:
        server.wait_for_log("loading weights")
        status, health = server.request("/health")
        assert status == 503
        assert (health["phase"], health["done"], health["total"]) == ("loading weights", 1, 4)
        assert server.request("/v1/completions", ENDLESS) == (503, {"error": health["error"]})


@pytest.mark.parametrize("name", ["scheduler", "detokenizer"])
def test_a_death_during_the_first_start_ends_the_server_and_is_named(tmp_path, name):
    with ScriptedServer(tmp_path, loads_for_ever=True) as server:
        server.wait_for_log("loading weights")
        workers = server.workers()
        workers[name].kill()
        assert server.process.wait(20) == 1
        assert f"stoker: error: the {name} process was ended by signal 9" in server.log
        assert_nothing_is_left(server, workers)


@pytest.mark.parametrize("loading", [True, False])
def test_no_child_outlives_a_killed_parent_and_the_port_is_free(tmp_path, loading):
    with ScriptedServer(tmp_path, loads_for_ever=loading) as server:
        server.wait_for_log("loading weights" if loading else "ready on")
        port, workers = server.port, server.workers()
        server.process.kill()
        assert_nothing_is_left(server, workers)
    with ScriptedServer(tmp_path, "--port", port) as again:
        assert again.wait_ready().complete("The")["choices"][0]["text"] == " cat"


@pytest.mark.parametrize("end", [Server.press_ctrl_c, lambda server: server.process.kill()])
def test_the_real_scheduler_ends_with_its_parent_while_importing(smol_folder, end):
    with Server("-m", smol_folder) as server:
        server.wait_for_log("listening")
        workers = server.workers()
        end(server)
        server.process.wait(20)
        assert_nothing_is_left(server, workers)


@pytest.mark.parametrize("loading", [True, False])
@pytest.mark.parametrize("end", [Server.press_ctrl_c, lambda server: server.process.terminate()])
def test_a_signal_ends_the_server_cleanly(tmp_path, loading, end):
    with ScriptedServer(tmp_path, loads_for_ever=loading) as server:
        server.wait_for_log("loading weights" if loading else "ready on")
        workers = server.workers()
        assert [path.stat().st_mode & 0o777 for path in server.temp.glob("stoker-*")] == [0o700]
        end(server)
        assert server.process.wait(20) == 0
        assert_nothing_is_left(server, workers)


def test_ctrl_c_tells_open_streams_even_with_a_stuck_scheduler(tmp_path):
    with ScriptedServer(tmp_path) as server:
        workers = server.wait_ready().workers()
        server.say(" cat", seconds_a_step=0.1)
        with server.connect("/v1/completions", ENDLESS | {"stream": True}) as connection:
            chunks = frames(connection.getresponse())
            next(chunks)
            workers["scheduler"].send_signal(signal.SIGSTOP)
            server.press_ctrl_c()
            assert "shutting down" in list(chunks)[-1]["error"]["message"]
        assert server.process.wait(20) == 0
        assert_nothing_is_left(server, workers)


def test_a_taken_port_is_one_line_before_anything_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server("-m", tmp_path, "--port", port) as server:
            assert server.process.wait(60) == 1
            (line,) = server.log.splitlines()
    assert f"port {port}: Address already in use" in line


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
def test_the_processes_around_the_scheduler_load_no_heavy_library(scripted):
    workers = scripted.workers()
    del workers["scheduler"]
    for process in [psutil.Process(scripted.process.pid), *workers.values()]:
        libraries = " ".join(region.path for region in process.memory_maps())
        assert "msgspec" in libraries
        assert "/torch/" not in libraries
        assert "/numpy/" not in libraries
