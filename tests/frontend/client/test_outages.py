"""What becomes of calls and tokenizer jobs when their worker dies, with workers that we play."""

import asyncio

import pytest

from stoker.frontend.client.calls import SchedulerCalls
from stoker.frontend.client.pins import PinKey, ReplicatedPins
from stoker.frontend.client.request import Caller
from stoker.frontend.client.tokenizers import Tokenizers
from stoker.frontend.errors import ApiError
from stoker.ipc.calls import Done, PinList, Pinned, SaveCache, Unpin
from stoker.ipc.prompts import Tokenized
from tests.frontend.client.test_pins import Replica, info


def play(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 20))


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def encode(tokenizers, text):
    return asyncio.create_task(tokenizers.encode([text], Caller(namespace="", user=""), 100, None))


def test_a_call_goes_to_the_next_scheduler_and_the_dead_ones_answer_is_ignored():
    async def scenario():
        calls = SchedulerCalls([replica := Replica()])
        task = asyncio.create_task(calls.ask(Unpin(id=0, name="rules")))
        call = await replica.get()
        calls.suspend(0)
        calls.on_answer(Done(call.id))
        await settle()
        assert not task.done()
        calls.resume(0)
        assert await replica.get() == call
        calls.on_answer(Done(call.id))
        assert await task == Done(call.id)

    play(scenario)


def test_a_call_that_is_open_at_three_crashes_fails():
    async def scenario():
        calls = SchedulerCalls([replica := Replica()])
        task = asyncio.create_task(calls.ask(Unpin(id=0, name="rules")))
        for _ in range(3):
            calls.resume(0)
            await replica.get()
            calls.suspend(0)
        assert (await task).message == "the scheduler crashed 3 times during this request"
        assert (await calls.ask(SaveCache(0))).reason == "failed"

    play(scenario)


def test_a_replica_gets_back_a_pin_that_another_has_yet_to_answer_but_none_that_expired():
    async def scenario():
        replicas = [Replica(), Replica()]
        pins = ReplicatedPins(calls := SchedulerCalls(replicas))
        tasks = []
        for name, expires_at in [("old", 1.0), ("new", None)]:
            tasks.append(asyncio.create_task(pins.pin(PinKey("", name), [1], None, "")))
            pin = info()
            pin.expires_at = expires_at
            calls.on_answer(Pinned((await replicas[1].get()).id, pin, 0, name.encode()))
            await settle()
        assert (pins.records(0), pins.records(1)) == ([], [b"new"])
        calls.close(ApiError(503, "closed"))
        await asyncio.gather(*tasks, return_exceptions=True)

    play(scenario)


def test_pins_are_listed_and_exported_by_the_replica_that_is_up(tmp_path):
    async def scenario():
        pins = ReplicatedPins(calls := SchedulerCalls([Replica(), up := Replica()]))
        calls.suspend(0)
        listing = asyncio.create_task(pins.describe("", ""))
        calls.on_answer(PinList((await up.get()).id, [info()]))
        assert await listing == [info()]
        export = asyncio.create_task(pins.export(PinKey("", "rules"), tmp_path, ""))
        calls.on_answer(Done((await up.get()).id))
        await export

    play(scenario)


def test_closing_fails_the_pin_calls_that_wait_for_their_names_turn_too():
    async def scenario():
        pins = ReplicatedPins(calls := SchedulerCalls([Replica()]))
        calls.suspend(0)
        tasks = [asyncio.create_task(pins.unpin(PinKey("", "rules"))) for _ in range(2)]
        await settle()
        calls.close(ApiError(503, "closed"))
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert list(map(str, errors)) == ["closed"] * 2

    play(scenario)


def test_a_dead_tokenizers_job_goes_to_another():
    async def scenario():
        first, second = Replica(), Replica()
        tokenizers = Tokenizers([first, second])
        task = encode(tokenizers, "text")
        await first.get()
        tokenizers.suspend(first)
        tokenizers.on_answer(Tokenized((await second.get()).id, [[7]]))
        assert (await task).prompts == [[7]]

    play(scenario)


def test_only_the_job_that_crashes_the_tokenizer_is_failed():
    async def scenario():
        tokenizers = Tokenizers([worker := Replica()])
        poison, *others = [encode(tokenizers, text) for text in ("poison", "a", "b")]
        excused = []
        while not all(task.done() for task in [poison, *others]):
            await settle()
            jobs = [worker.get_nowait() for _ in range(worker.qsize())]
            if any(job.prompts == ["poison"] for job in jobs):
                excused.append(tokenizers.suspend(worker))
                await settle()
                tokenizers.resume(worker)
            else:
                for job in jobs:
                    tokenizers.on_answer(Tokenized(job.id, [[7]]))
        assert excused == [False, True, True]
        assert [task.result().prompts for task in others] == [[[7]]] * 2
        with pytest.raises(ApiError, match="crashed 3 times"):
            await poison

    play(scenario)


def test_closing_fails_the_jobs_that_wait_for_a_tokenizer():
    async def scenario():
        tokenizers = Tokenizers([worker := Replica()])
        tasks = [encode(tokenizers, text) for text in "ab"]
        await settle()
        tokenizers.suspend(worker)
        await settle()
        tokenizers.close(ApiError(503, "closed"))
        assert (
            list(map(str, await asyncio.gather(*tasks, return_exceptions=True))) == ["closed"] * 2
        )

    play(scenario)
