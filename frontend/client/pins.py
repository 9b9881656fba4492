"""Keeps the named pins the same on every replica."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import starmap
from pathlib import Path
from typing import NamedTuple, TypeVar, get_args
from weakref import WeakValueDictionary

from msgspec.structs import replace

from ...ipc.calls import (
    CallAnswer,
    CallRefused,
    Done,
    ExportPin,
    ListPins,
    Pin,
    PinInfo,
    PinList,
    PinLocation,
    Pinned,
    Unpin,
)
from .calls import SchedulerCalls, expect, uninterrupted

Result = TypeVar("Result")


class PinKey(NamedTuple):
    namespace: str
    name: str


class ReplicatedPins:
    """A change runs to its end even if its caller leaves, which keeps its file in place too."""

    def __init__(self, calls: SchedulerCalls) -> None:
        self._calls = calls
        self._locks: WeakValueDictionary[PinKey, asyncio.Lock] = WeakValueDictionary()
        # By replica, since each answers in its own time and may die before another has.
        self._kept: list[dict[PinKey, Pinned]] = [{} for _ in range(calls.num_replicas)]

    def records(self, replica: int) -> list[bytes]:
        """What a restarted replica needs to compute its pins again."""
        return [pinned.record for pinned in self._kept[replica].values()]

    async def pin(
        self, key: PinKey, source: list[int] | Path, ttl: float | None, user: str
    ) -> tuple[PinInfo, int]:
        """Returns the pin, and how many of its tokens no replica had to compute."""
        origin = str(source) if isinstance(source, Path) else source
        call = Pin(namespace=key.namespace, name=key.name, source=origin, ttl=ttl, user=user)

        async def pin_all_or_none() -> list[CallAnswer]:
            answers = await self._change_all(key, call)
            if {Pinned, CallRefused} <= set(map(type, answers)):
                await self._unpin_all(key)
            return answers

        pinned = [expect(each, Pinned) for each in await self._with_lock(key, pin_all_or_none)]
        return _merge([each.pin for each in pinned]), min(each.num_cached_tokens for each in pinned)

    async def unpin(self, key: PinKey) -> None:
        answers = await self._with_lock(key, lambda: self._unpin_all(key))
        known = [a for a in answers if not (isinstance(a, CallRefused) and a.reason == "not_found")]
        for answer in known or answers:
            expect(answer, Done)

    async def export(self, key: PinKey, path: Path, user: str) -> None:
        call = ExportPin(namespace=key.namespace, name=key.name, path=str(path), user=user)
        answer = await self._with_lock(
            key, lambda: self._calls.ask(call, self._calls.replicas_to_ask[0])
        )
        expect(answer, Done)

    async def describe(self, namespace: str) -> list[PinInfo]:
        call, copies = ListPins(namespace=namespace), defaultdict(list)
        asked = (self._calls.ask(call, replica) for replica in self._calls.replicas_to_ask)
        for answer in await asyncio.gather(*asked):
            for pin in expect(answer, PinList).pins:
                copies[pin.name].append(pin)
        return [_merge(copies[name]) for name in sorted(copies)]

    async def _unpin_all(self, key: PinKey) -> list[CallAnswer]:
        return await self._change_all(key, Unpin(namespace=key.namespace, name=key.name))

    async def _change_all(self, key: PinKey, call: Pin | Unpin) -> list[CallAnswer]:
        async def change(replica: int, kept: dict[PinKey, Pinned]) -> CallAnswer:
            answer = await self._calls.ask(call, replica)
            if isinstance(answer, Pinned):
                _forget_expired(kept, time.time())
                kept[key] = answer
            elif isinstance(call, Unpin):
                kept.pop(key, None)
            return answer

        return await asyncio.gather(*starmap(change, enumerate(self._kept)))

    async def _with_lock(self, key: PinKey, work: Callable[[], Awaitable[Result]]) -> Result:
        async with self._locks.setdefault(key, asyncio.Lock()):
            return await uninterrupted(work())


def _forget_expired(kept: dict[PinKey, Pinned], now: float) -> None:
    for key in [key for key, each in kept.items() if (each.pin.expires_at or now) < now]:
        del kept[key]


def _merge(copies: list[PinInfo]) -> PinInfo:
    """One pin from its copies on the replicas. Its tier is the slowest of theirs."""
    return replace(
        copies[0],
        tier=max((copy.tier for copy in copies), key=get_args(PinLocation).index),
        on_disk=all(copy.on_disk for copy in copies),
        hits=sum(copy.hits for copy in copies),
    )
