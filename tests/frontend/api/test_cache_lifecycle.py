"""The cache's part in how a server starts and stops."""

import signal

import pytest

from stoker.ipc.calls import Prepare, SaveCache
from tests.support.scripted import ScriptedServer
from tests.support.server import is_gone, wait_until
from tests.support.tiny_tokenizer import tokens_of


def test_health_is_503_until_the_system_prompt_is_computed(tmp_path):
    (tmp_path / "system.txt").write_text("The cat sat.\n")
    with ScriptedServer(tmp_path, "--system-prompt-file", tmp_path / "system.txt") as server:
        server.say(" cat", seconds_a_step=1000)
        (prepare,) = wait_until(lambda: server.received(Prepare))
        assert prepare.system_prompt == tokens_of("<s><|turn|>system\nThe cat sat.<|end|><|turn|>")
        status, health = server.request("/health")
        phase = f"computing the system prompt ({len(prepare.system_prompt)} tokens)"
        assert (status, health["phase"]) == (503, phase)
        assert server.request("/v1/prompts")[0] == 503


@pytest.mark.parametrize("dies", [False, True])
def test_saving_the_cache_ends_at_a_second_signal_or_a_schedulers_death(tmp_path, dies):
    with ScriptedServer(tmp_path, "--cache-dir", tmp_path / "kv") as server:
        workers = server.wait_ready().workers()
        scheduler = workers.pop("scheduler")
        scheduler.send_signal(signal.SIGSTOP)
        server.press_ctrl_c()
        server.wait_for_log("saving the cache")
        for unneeded in workers.values():
            unneeded.kill()
        wait_until(lambda: all(map(is_gone, workers.values())))
        assert "shutting down" in server.request("/health")[1]["error"]["message"]
        scheduler.kill() if dies else server.press_ctrl_c()
        assert server.process.wait(20) == int(dies)
        assert "not all of the cache was saved" in server.log
        assert "Traceback" not in server.log


def test_the_cache_is_saved_when_every_process_gets_sigterm(tmp_path):
    with ScriptedServer(tmp_path, "--cache-dir", tmp_path / "kv") as server:
        for process in [*server.wait_ready().workers().values(), server.process]:
            process.terminate()
        assert server.process.wait(20) == 0
        assert server.received(SaveCache)
        assert "not all of the cache was saved" not in server.log


def test_a_dead_scheduler_is_not_asked_to_save(tmp_path):
    with ScriptedServer(tmp_path, "--cache-dir", tmp_path / "kv", "--max-restarts", 0) as server:
        server.wait_ready().workers()["scheduler"].kill()
        assert server.process.wait(20) == 1
        assert "saving" not in server.log


@pytest.mark.parametrize("keys", [[], pytest.param(["--api-key", "k"], marks=pytest.mark.slow)])
def test_listening_beyond_loopback_without_a_key_is_warned_of(tmp_path, scripted, keys):
    with ScriptedServer(tmp_path, "--host", "0.0.0.0", *keys, loads_for_ever=True) as server:
        assert server.request("/health")[0] == 503
        assert ("no --api-key" in server.log) == (not keys)
    assert "no --api-key" not in scripted.log
