"""Many connections at once, while another process times /health."""

import asyncio
import http.client
import io
import json
from types import SimpleNamespace
from typing import Any

from yarl import URL

from .cases import TINY
from .findings import Burst
from .health import watch_health
from .replies import BadReplyError, ParsedReply, read_reply
from .traffic import SECONDS_TO_ANSWER, body_of, has_error_message

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def run_burst(url: URL, connections: int, expected: ParsedReply) -> Burst:
    """All connections are open before the first request is written, and then all are written."""
    burst = Burst(connections)
    async with watch_health(url) as take_times:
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
        burst.health_ms = await take_times()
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
