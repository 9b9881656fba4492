"""What the frontend sends to a tokenizer that we play."""

import asyncio

import pytest

from stoker.frontend.client import tokenizers as module
from stoker.frontend.client.request import Caller
from stoker.frontend.client.tokenizers import Tokenizers
from stoker.frontend.errors import ApiError
from stoker.ipc.prompts import Cancel, Tokenized, TooLong
from stoker.ipc.replies import ReplyRules
from tests.frontend.client.test_outages import play, settle
from tests.frontend.client.test_pins import Replica


def start(tokenizers, prompts, tenant="a"):
    caller = Caller(namespace="", user="", tenant=tenant)
    return asyncio.create_task(tokenizers.encode(prompts, caller, 100, ReplyRules()))


def test_the_tokenizer_is_told_whose_job_it_is_and_when_the_client_leaves():
    async def scenario():
        task = start(Tokenizers([worker := Replica()]), ["text"])
        job = await worker.get()
        task.cancel()
        assert (job.tenant, await worker.get()) == ("a", Cancel(job.id))

    play(scenario)


def test_a_batch_goes_in_parts_and_keeps_its_order(monkeypatch):
    async def scenario():
        tokenizers = Tokenizers([worker := Replica()])
        task = start(tokenizers, ["a", [9], "ccccc", "bb"])
        for texts, has_rules in [(["ccccc"], False), (["bb", "a"], True)]:
            job = await worker.get()
            assert (job.prompts, job.rules is not None) == (texts, has_rules)
            tokenizers.on_answer(Tokenized(job.id, [[len(text)] for text in texts]))
        assert (await task).prompts == [[1], [9], [5], [2]]

    monkeypatch.setattr(module, "PART_CHARACTERS", 4)
    play(scenario)


def test_the_rest_of_a_refused_batch_is_never_sent():
    async def scenario():
        tokenizers = Tokenizers([worker := Replica()])
        task = start(tokenizers, ["a" * 10**6] * 30)
        job = await worker.get()
        tokenizers.on_answer(TooLong(job.id, 120))
        with pytest.raises(ApiError, match="at least 120 tokens"):
            await task
        assert (len(job.prompts), worker.qsize()) == (1, 0)

    play(scenario)


def test_after_a_crash_tenants_take_turns():
    async def scenario():
        tokenizers = Tokenizers([worker := Replica()])
        tasks = [start(tokenizers, ["text"], tenant) for tenant in "aaaab"]
        for _ in tasks:
            await worker.get()
        tokenizers.suspend(worker)
        await settle()
        tokenizers.resume(worker)
        order = ""
        for _ in tasks:
            job = await worker.get()
            order += job.tenant
            tokenizers.on_answer(Tokenized(job.id, [[7]]))
        assert order == "abaaa"

    play(scenario)
