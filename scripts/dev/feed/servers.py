"""The two servers that are compared. Each function is the whole life of a process."""

import asyncio
import dataclasses

import uvloop
from aiohttp import web

from ....cli.command import build_parser
from ....cli.settings import read_serve_flags
from ....launcher.serve import serve
from ....launcher.workers import plan_workers
from . import OUTPUT_LENGTH, instant


def run_stoker(port: int, folder: str) -> None:
    flags = ["serve", "--model", folder, "--dummy-weight", "--port", str(port)]
    settings = read_serve_flags(build_parser().parse_args(flags))
    plan = plan_workers(settings)
    schedulers = [dataclasses.replace(each, module=instant.__name__) for each in plan.schedulers]
    serve(settings, dataclasses.replace(plan, schedulers=schedulers))


def run_bare(port: int, chunk: bytes) -> None:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def stream(request: web.Request) -> web.StreamResponse:
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(OUTPUT_LENGTH):
            await response.write(chunk)
            await asyncio.sleep(0)  # the streams take turns, as they do under a model
        return response

    app = web.Application()
    app.add_routes([web.get("/health", health), web.post("/v1/completions", stream)])
    web.run_app(
        app,
        host="127.0.0.1",
        port=port,
        backlog=4096,
        access_log=None,
        print=None,
        loop=uvloop.new_event_loop(),
    )
