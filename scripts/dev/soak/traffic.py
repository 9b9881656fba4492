"""Clients that keep a server busy: most wait for their reply, some leave and some err."""

import asyncio
import json
import random
from contextlib import suppress
from itertools import count

import aiohttp

from .cases import CHAT, COMPLETIONS, Case, Json, bad_requests
from .findings import Kind, Sent
from .replies import BadReplyError, ParsedReply, read_reply

SECONDS_TO_ANSWER = 300  # beyond which a request counts as hung
SHARES: dict[Kind, float] = {"kept": 0.7, "left": 0.2, "bad": 0.1}
COLD_SHARE = 0.3  # these get a cache of their own, so that prefill and eviction never cease
USERS = ["a", "a", "a", "b", "c"]  # unequal, so that one is preempted for the others
MAX_SECONDS_TO_LEAVE = 3.0
FAILURES = BadReplyError, aiohttp.ClientError, TimeoutError


def body_of(case: Case, is_stream: bool) -> Json:
    has_options = is_stream and case.path in (CHAT, COMPLETIONS)
    options = {"stream_options": {"include_usage": True}} if has_options else {}
    return case.body | {"stream": is_stream} | options


async def ask(session: aiohttp.ClientSession, path: str, body: Json, id: str = "") -> ParsedReply:
    async with session.post(path, json=body, headers={"X-Request-Id": id}) as response:
        return read_reply(path, response.status, await response.read(), body["stream"])


class MixedClients:
    def __init__(self, session: aiohttp.ClientSession, cases: list[Case], seed: int) -> None:
        self.sent: list[Sent] = []
        self.open: dict[str, Sent] = {}
        self.is_over = False
        self._session, self._cases, self._bad = session, cases, bad_requests()
        self._rng, self._numbers = random.Random(seed), count()

    async def run_client(self) -> None:
        rng = self._rng
        while not self.is_over:
            id, case = f"soak-{next(self._numbers)}", rng.choice(self._cases)
            body = body_of(case, is_stream=rng.random() < 0.6)
            body |= {"cache_salt": id} if rng.random() < COLD_SHARE else {}
            body |= {"user": rng.choice(USERS)}
            (kind,) = rng.choices(list(SHARES), list(SHARES.values()))
            self.open[id] = sent = Sent(id, kind, "bad request" if kind == "bad" else case.name)
            try:
                if kind == "kept":
                    sent.reply = await ask(self._session, case.path, body, id)
                elif kind == "left":
                    await self._disconnect_early(sent, case.path, body)
                else:
                    await self._send_bad_request(sent)
            except FAILURES as error:
                sent.problem = str(error) or type(error).__name__
                await asyncio.sleep(1)  # a server that is gone refuses at once
            self.sent.append(self.open.pop(id))

    async def _disconnect_early(self, sent: Sent, path: str, body: Json) -> None:
        """In the queue, in prefill or amid the reply. One that is answered first is kept."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SECONDS_TO_LEAVE * self._rng.random() ** 2):
                sent.reply = await ask(self._session, path, body, sent.id)
                sent.kind = "kept"

    async def _send_bad_request(self, sent: Sent) -> None:
        path, data = self._rng.choice(self._bad)
        async with self._session.post(path, data=data, headers={"X-Request-Id": sent.id}) as answer:
            content = await answer.read()
        if not (400 <= answer.status < 500 and has_error_message(content)):
            raise BadReplyError(f"{path} {data[:60]!r} got {answer.status}: {content[:200]!r}")


def has_error_message(content: bytes) -> bool:
    try:
        return bool(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return False
