"""Keeps the named pins the same on every replica."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, TypeVar, get_args
from weakref import WeakValueDictionary

from msgspec.structs import replace

from ..ipc.calls import (
    CallAnswer,
    Declined,
    Done,
    Export,
    ListPins,
    Pin,
    PinInfo,
    PinList,
    Pinned,
    Tier,
    Unpin,
)
from .calls import Calls, expect, see_through

Result = TypeVar("Result")


class PinKey(NamedTuple):
    namespace: str
    name: str


class Pins:
    """A change that has begun is seen through, which also keeps its file in place until then."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._locks: WeakValueDictionary[PinKey, asyncio.Lock] = WeakValueDictionary()

    async def pin(
        self, key: PinKey, source: list[int] | Path, ttl: float | None, user: str
    ) -> tuple[PinInfo, int]:
        """Returns the pin, and how many of its tokens no replica had to compute."""
        origin = str(source) if isinstance(source, Path) else source
        call = Pin(id=0, namespace=key.namespace, name=key.name, source=origin, ttl=ttl, user=user)

        async def pin_all_or_none() -> list[CallAnswer]:
            answers = await self._calls.ask_all(lambda id: replace(call, id=id))
            if {Pinned, Declined} <= set(map(type, answers)):
                await self._unpin_all(key)
            return answers

        pinned = [expect(each, Pinned) for each in await self._in_turn(key, pin_all_or_none)]
        return _merge([each.pin for each in pinned]), min(each.num_cached_tokens for each in pinned)

    async def unpin(self, key: PinKey) -> None:
        answers = await self._in_turn(key, lambda: self._unpin_all(key))
        known = [a for a in answers if not (isinstance(a, Declined) and a.reason == "not_found")]
        for answer in known or answers:
            expect(answer, Done)

    async def export(self, key: PinKey, path: Path, user: str) -> None:
        call = Export(id=0, namespace=key.namespace, name=key.name, path=str(path), user=user)
        answer = await self._in_turn(key, lambda: self._calls.ask(lambda id: replace(call, id=id)))
        expect(answer, Done)

    async def describe(self, namespace: str) -> list[PinInfo]:
        copies = defaultdict(list)
        for answer in await self._calls.ask_all(lambda id: ListPins(id=id, namespace=namespace)):
            for pin in expect(answer, PinList).pins:
                copies[pin.name].append(pin)
        return [_merge(copies[name]) for name in sorted(copies)]

    async def _unpin_all(self, key: PinKey) -> list[CallAnswer]:
        namespace, name = key
        return await self._calls.ask_all(lambda id: Unpin(id=id, namespace=namespace, name=name))

    async def _in_turn(self, key: PinKey, work: Callable[[], Awaitable[Result]]) -> Result:
        async with self._locks.setdefault(key, asyncio.Lock()):
            return await see_through(work())


def _merge(copies: list[PinInfo]) -> PinInfo:
    """One pin from its copies on the replicas. It is as far away as the furthest of them."""
    return replace(
        copies[0],
        tier=max((copy.tier for copy in copies), key=get_args(Tier).index),
        on_disk=all(copy.on_disk for copy in copies),
        hits=sum(copy.hits for copy in copies),
    )
