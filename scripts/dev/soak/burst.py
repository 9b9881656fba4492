"""Many connections at once, while another process times /health."""

import asyncio
import http.client
import io
import json
import math
import multiprocessing
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from yarl import URL

from .cases import TINY
from .findings import Burst
from .replies import BadReplyError, ParsedReply, read_reply
from .traffic import SECONDS_TO_ANSWER, body_of, has_error_message

SECONDS_BETWEEN_PROBES = 0.02
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def run_burst(url: URL, connections: int, expected: ParsedReply) -> Burst:
    """All connections are open before the first request is written, and then all are written."""
    burst, context = Burst(connections), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    # In this process, a probe would be timed with the work of all these clients.
    prober = context.Process(target=_probe, args=(url, theirs), daemon=True)
    prober.start()
    theirs.close()
    await asyncio.to_thread(ours.recv)
    opening = (asyncio.open_connection(url.host, url.port) for _ in range(connections))
    opened = await asyncio.gather(*opening, return_exceptions=True)
    burst.problems += [repr(each) for each in opened if isinstance(each, BaseException)]
    await asyncio.gather(
        *(
            _exchange(url, streams, number % 2 == 0, expected, burst)
            for number, streams in enumerate(opened)
            if not isinstance(streams, BaseException)
        )
    )
    ours.send(None)
    burst.health_ms = await asyncio.to_thread(ours.recv)
    prober.join()
    return burst


async def _exchange(
    url: URL, streams: Streams, is_stream: bool, expected: ParsedReply, burst: Burst
) -> None:
    (reader, writer), body = streams, json.dumps(body_of(TINY, is_stream))
    head = f"POST {TINY.path} HTTP/1.1\r\nHost: {url.authority}\r\nConnection: close\r\n"
    try:
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        received = await asyncio.wait_for(reader.read(), SECONDS_TO_ANSWER)
        source: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(received))
        response = http.client.HTTPResponse(source)
        response.begin()
        content = response.read()
        if (
            response.status == 429
            and response.headers["Retry-After"]
            and has_error_message(content)
        ):
            burst.refused += 1
        elif (reply := read_reply(TINY.path, response.status, content, is_stream)) == expected:
            burst.served += 1
        else:
            burst.problems.append(f"got {reply}, not {expected}")
    except (OSError, http.client.HTTPException, BadReplyError) as error:
        burst.problems.append(repr(error))
    finally:
        writer.close()


def _probe(url: URL, pipe: Connection) -> None:
    """On a new connection each time, as a load balancer's are."""
    times = []
    pipe.send(None)
    while True:
        began = time.monotonic()
        connection = http.client.HTTPConnection(url.authority, timeout=SECONDS_TO_ANSWER)
        try:
            connection.request("GET", "/health")
            is_well = connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            is_well = False
        times.append(1000 * (time.monotonic() - began) if is_well else math.inf)
        connection.close()
        if pipe.poll(SECONDS_BETWEEN_PROBES):
            pipe.send(times)
            return
