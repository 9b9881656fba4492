"""Ranks, replicas and nodes, in real processes on gloo."""

import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, frames, is_gone, wait_until
from tests.support.tiny_tokenizer import write_tokenizer

PROMPT = random.Random(0).choices(range(500), k=150)
LONG = {"prompt": [300], "max_tokens": 100, "ignore_eos": True, "seed": 1, "stream": True}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The model has 3 KV heads, which 2 ranks cannot split evenly."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), attention_bias=True)
    return ["-m", write_tokenizer(folder), "--device", "cpu", "--num-tokens", 4096, "--threads", 1]


@pytest.fixture(scope="module")
def one_rank(flags):
    with Server(*flags) as server:
        return answer(server.wait_ready())


def answer(server):
    """The logprobs of a prompt, and of a seeded reply to it."""
    fields = {"max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 0, "echo": True}
    (choice,) = server.complete(PROMPT, **fields)["choices"]
    return choice["text"], choice["logprobs"]["token_logprobs"][1:]


def assert_answers_as(server, expected):
    text, logprobs = answer(server)
    assert text == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=0.05)


def assert_a_stream_outlives(worker, server):
    with server.connect("/v1/completions", LONG) as connection:
        chunks = frames(connection.getresponse())
        first = next(chunks)
        worker.kill()
        *rest, _ = chunks
    server.wait_for_log("recovered")
    disturbed, solo = (
        "".join(chunk["choices"][0]["text"] for chunk in stream)
        for stream in ([first, *rest], server.stream("/v1/completions", LONG))
    )
    assert disturbed == solo


def cached_tokens(server, prompt):
    usage = server.complete(prompt, max_tokens=1)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def last_line(server):
    assert server.process.wait(60) == 1
    return server.log.splitlines()[-1]


@pytest.fixture
def node(flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    @contextmanager
    def start(rank, *more):
        topology = ["--tp-size", 2, "--nnodes", 2, "--node-rank", rank, "--dist-init-addr", address]
        with Server(*flags, *topology, *more) as server:
            yield server

    return start


def test_two_ranks_answer_as_one(flags, one_rank):
    with Server(*flags, "--tp-size", 2) as server:
        assert_answers_as(server.wait_ready(), one_rank)

        def generate(seed):
            fields = {"max_tokens": 20, "ignore_eos": True, "seed": seed, "logprobs": 0}
            return server.complete(PROMPT[: 40 + seed], **fields)["choices"]

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(generate, range(6))) == [generate(seed) for seed in range(6)]

        fields = {"grammar": 'root ::= [12] " red cat"{40} "."', "max_tokens": 300, "n": 2}
        reply = server.complete(PROMPT, seed=1, **fields)
        assert all(re.fullmatch(r"[12]( red cat){40}\.", each["text"]) for each in reply["choices"])
        assert reply["timings"]["draft_n_accepted"]

        workers = server.workers()
        sockets = [each for worker in workers.values() for each in worker.net_connections("inet")]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["--tp-size", 4],  # a KV head is replicated
        ["--tp-size", 2, "--backend", "reference"],
        ["--tp-size", 2, "--dp-size", 2],
    ],
)
def test_other_splits_answer_as_one_rank(flags, one_rank, more):
    with Server(*flags, *more) as server:
        for _ in range(2):
            assert_answers_as(server.wait_ready(), one_rank)


def test_replicas_share_the_conversations_and_keep_them(flags):
    rng = random.Random(1)
    conversations = [rng.choices(range(500), k=600) for _ in range(10)]  # more than one pool holds
    with Server(*flags, "--dp-size", 2) as server:
        server.wait_ready()
        assert max(cached_tokens(server, each) for each in conversations) < 3
        for _ in range(2):
            rng.shuffle(conversations)
            for each in conversations:
                num_earlier = len(each)
                each += rng.choices(range(500), k=20)
                assert cached_tokens(server, each) >= num_earlier


def test_a_rank_that_never_joins_is_named(flags):
    with Server(*flags, "--tp-size", 2, "--dist-timeout", 3) as server:
        server.wait_for_log("listening")
        server.workers()["rank-1"].send_signal(signal.SIGSTOP)
        assert "rank-1 did not join within --dist-timeout (3 s)" in last_line(server)


def test_two_nodes_serve_as_one_and_end_together(node, one_rank):
    with node(1) as second, node(0, "--max-restarts", 0) as first:
        assert_answers_as(first.wait_ready(), one_rank)
        second.wait_ready().workers()["rank-1"].kill()
        assert "on node 1, the rank-1 process was ended" in last_line(first)
        assert "the rank-1 process was ended" in last_line(second)


@pytest.mark.slow
def test_two_nodes_restart_their_ranks_together_and_drain_together(node):
    with node(1) as second, node(0) as first:
        first.wait_ready()
        assert_a_stream_outlives(second.wait_ready().workers()["rank-1"], first)
        first.replace("rank-0")
        with first.connect("/v1/completions", LONG | {"max_tokens": 500}) as connection:
            chunks = frames(connection.getresponse())
            next(chunks)
            second.process.terminate()
            first.process.terminate()
            assert list(chunks)[-1] == "[DONE]"
        assert (first.process.wait(60), second.process.wait(60)) == (0, 0)


@pytest.mark.slow
def test_a_replica_of_two_ranks_restarts_without_the_other(flags):
    with Server(*flags, "--tp-size", 2, "--dp-size", 2) as server:
        before = server.wait_ready().workers()
        assert_a_stream_outlives(before["replica-0-rank-0"], server)
        server.replace("replica-1-rank-1")
        restarted = re.findall(r"restarting (\S+)", server.log)
        assert restarted == ["replica-0", "replica-1"]


def test_stopping_the_first_node_stops_the_other_cleanly(node):
    with node(0) as first, node(1) as second:
        first.wait_for_log("starting the engine")
        first.press_ctrl_c()
        assert (first.process.wait(60), second.process.wait(60)) == (0, 0)


def test_a_lost_node_is_named(node):
    with node(0) as first, node(1) as second:
        second.wait_for_log("starting the engine")
        ranks = psutil.Process(second.process.pid).children()
        second.process.kill()
        assert "the connection to node 1 (rank-1) was lost" in last_line(first)
        wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.parametrize(("rank", "absent"), [(0, "node 1 (rank-1)"), (1, "node 0 (rank-0)")])
def test_a_node_that_never_comes_is_named(node, rank, absent):
    with node(rank, "--dist-timeout", 1) as server:
        assert absent in last_line(server)


def test_nodes_that_disagree_both_say_on_what(node):
    with node(0) as first, node(1, "--num-tokens", 2048) as second:
        for server in (first, second):
            assert "disagree on --num-tokens: 4096 on node 0, 2048 on node 1" in last_line(server)
