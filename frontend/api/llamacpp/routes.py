"""The routes of llama.cpp's server."""

import re
from importlib.metadata import version

from aiohttp import web

from ...client.client import EngineClient
from ...client.request import Options
from ...http.streaming import parse_delivery
from ...http.tenants import tenant_of
from ...http.wire import convert, json_response, read_fields, translate
from ...stats.record import record_of
from ..common.queueing import queued
from .completion import Extras, encode_mixed, parse_completion
from .reply import Reply
from .settings import describe_settings, with_defaults
from .slot_files import SlotFiles
from .slot_routes import SlotRoutes
from .text_routes import TextRoutes

# Those whose errors have llama.cpp's shape.
NATIVE_PATHS = re.compile(r"/(completions?|(de)?tokenize|apply-template|props|slots(/.*)?)")
# Under any template, since the generic tool prompt stands in for one that knows no tools.
TEMPLATE_CAPS = ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls")


class LlamaRoutes:
    def __init__(
        self, client: EngineClient, model_name: str, files: SlotFiles | None, lists_slots: bool
    ) -> None:
        self._client = client
        self._model_name = model_name
        self._files = files
        self._lists_slots = lists_slots

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/completion", queued(self.completion))
        router.add_post("/completions", queued(self.completion))
        router.add_get("/props", self.props)
        TextRoutes(self._client).add_to(router)
        SlotRoutes(self._client, self._files, self._lists_slots).add_to(router)

    async def completion(self, http: web.Request) -> web.StreamResponse:
        client, fields = self._client, await read_fields(http)
        delivery, extras = parse_delivery(fields), convert(fields, Extras)
        request = await translate(http, parse_completion, fields, tenant_of(http), client.model())
        request.prompts = await encode_mixed(request.prompts, client.tokenizers())
        started = client.generate(request, record_of(http), delivery.reports_progress)
        async with started as generation:
            reply = Reply(client, self._model_name, request, generation, delivery, extras)
            return await reply.send(http)

    async def props(self, _: web.Request) -> web.Response:
        model = self._client.model()
        params = describe_settings(with_defaults(Options(), model), model)
        params |= {"n_probs": 0, "stream": False, "timings_per_token": False}
        body = {
            "default_generation_settings": {"params": params, "n_ctx": model.engine.context_length},
            "total_slots": self._client.slots.num_listed,
            "model_alias": self._model_name,
            "model_path": self._model_name,
            "modalities": dict.fromkeys(("vision", "video", "audio"), False),
            "endpoint_slots": self._lists_slots,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "chat_template": model.text.chat_template,
            "chat_template_caps": dict.fromkeys(TEMPLATE_CAPS, True),
            "bos_token": model.text.bos_token,
            "eos_token": model.text.eos_token,
            "build_info": f"stoker {version('stoker')}",
            "is_sleeping": False,
        }
        return json_response(body)
