"""The frontend's promises to the schedulers about calls, held against replicas that we play."""

import asyncio

import pytest

from stoker.frontend.client.calls import SchedulerCalls
from stoker.frontend.client.pins import PinKey, ReplicatedPins
from stoker.frontend.errors import ApiError
from stoker.ipc.calls import CallRefused, Done, Pin, PinInfo, PinList, Pinned, Unpin

KEY = PinKey("mine", "rules")


class Replica(asyncio.Queue):
    send = asyncio.Queue.put_nowait


def info(tier="memory", hits=0):
    sizes = {"num_tokens": 1, "num_bytes": 1, "created_at": 0.0, "expires_at": None}
    return PinInfo(name="rules", tier=tier, on_disk=False, hits=hits, **sizes)


def play(scenario):
    async def main():
        replicas = [Replica(), Replica()]
        calls = SchedulerCalls(replicas)

        async def answer(*makers):
            received = [await replica.get() for replica in replicas]
            for call, make in zip(received, makers, strict=True):
                calls.on_answer(make(call.id))
            return [type(call) for call in received]

        await asyncio.wait_for(scenario(ReplicatedPins(calls), answer, replicas), 20)

    asyncio.run(main())


def pinned(id):
    return Pinned(id, info(), 0)


def no_room(id):
    return CallRefused(id, "no_room", "too large")


def test_a_pin_that_one_replica_refuses_is_taken_back_from_all():
    async def scenario(pins, answer, _):
        task = asyncio.create_task(pins.pin(KEY, [1], None, ""))
        assert await answer(pinned, no_room) == [Pin, Pin]
        assert await answer(Done, Done) == [Unpin, Unpin]
        with pytest.raises(ApiError, match="too large"):
            await task

    play(scenario)


@pytest.mark.parametrize(("reason", "fails"), [("not_found", False), ("failed", True)])
def test_an_unpinning_fails_if_it_does_on_any_replica_that_had_the_pin(reason, fails):
    async def scenario(pins, answer, _):
        task = asyncio.create_task(pins.unpin(KEY))
        await answer(Done, lambda id: CallRefused(id, reason, "why"))
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        assert isinstance(outcome, ApiError) == fails

    play(scenario)


def test_a_name_stays_taken_until_the_call_of_a_client_that_left_is_answered():
    async def scenario(pins, answer, replicas):
        first = asyncio.create_task(pins.pin(KEY, [1], None, ""))
        second = asyncio.create_task(pins.unpin(KEY))
        while replicas[1].empty():
            await asyncio.sleep(0)
        first.cancel()
        for _ in range(20):
            await asyncio.sleep(0)
        assert (first.done(), replicas[0].qsize()) == (False, 1)
        assert await answer(pinned, pinned) == [Pin, Pin]
        assert await answer(Done, Done) == [Unpin, Unpin]
        await second
        assert first.cancelled()

    play(scenario)


def test_listed_pins_are_merged_by_name():
    async def scenario(pins, answer, _):
        task = asyncio.create_task(pins.describe("mine", ""))
        near, far = info("memory", 2), info("disk", 3)
        await answer(lambda id: PinList(id, [near]), lambda id: PinList(id, [far]))
        assert await task == [info("disk", 5)]

    play(scenario)
