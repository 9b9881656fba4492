"""Sends a generation as the reply of /completion."""

from typing import Any

from aiohttp import web
from msgspec import to_builtins

from ....ipc.prompts import Chat
from ....ipc.text import TokenLogprobs
from ...client.client import EngineClient
from ...client.generation import Event, Generation
from ...client.request import Request
from ...http.streaming import Delivery, EventStream, event_stream, frame
from ...http.wire import Json, json_response
from .completion import Extras
from .errors import error_body
from .settings import describe_settings

STOP_TYPES = {"end_token": "eos", "stop_string": "word", "limit": "limit", None: "none"}


class Reply:
    def __init__(
        self,
        client: EngineClient,
        model_name: str,
        request: Request,
        generation: Generation,
        delivery: Delivery,
        extras: Extras,
    ) -> None:
        self._client, self._model_name = client, model_name
        self._request, self._generation = request, generation
        self._delivery, self._extras = delivery, extras
        self._slot = client.slots.id_of(generation)
        self._with_new_line: set[int] = set()  # choices

    async def send(self, http: web.Request) -> web.StreamResponse:
        if not self._delivery.stream:
            results = [await self._whole(event) for event in await self._generation.collect()]
            return json_response(results if len(results) > 1 else results[0])
        async with event_stream(http, self._delivery, lambda e: frame(error_body(e))) as stream:
            await self._stream(stream)
        return stream.response

    async def _stream(self, stream: EventStream) -> None:
        async for events in self._generation:
            # Text that was held back gets a chunk too, since clients read none from the last.
            chunks = [self._chunk(each) for each in events if each.text or not each.finish_reason]
            await stream.write(b"".join(map(frame, chunks)))
            for event in events:
                if event.finish_reason:
                    await stream.write(frame(self._select(await self._summary(event))))
        await stream.finish(b"")

    def _chunk(self, event: Event) -> Json:
        if "\n" in event.text:
            self._with_new_line.add(event.choice)
        chunk = self._head(event) | {
            "content": event.text,
            "tokens": [] if event.token is None else [event.token],
            "stop": False,
        }
        if event.progress:
            chunk["prompt_progress"] = event.progress
        elif self._delivery.timings_per_token:
            chunk["timings"] = self._generation.timings(event)
        if event.logprobs:
            chunk["completion_probabilities"] = _probabilities(event.logprobs)
        return chunk

    async def _whole(self, event: Event) -> Json:
        result = await self._summary(event)
        result |= {"content": event.text, "has_new_line": "\n" in event.text}
        if self._extras.return_tokens:
            result["tokens"] = self._generation.choices[event.choice].output
        if event.logprobs:
            result["completion_probabilities"] = _probabilities(event.logprobs)
        return self._select(result)

    def _head(self, event: Event) -> Json:
        return {
            "index": event.choice,
            "content": "",
            "tokens": [],
            "id_slot": self._slot,
            "stop": True,
            "tokens_predicted": event.num_choice_tokens,
            "tokens_evaluated": len(self._generation.choices[event.choice].prompt),
        }

    async def _summary(self, event: Event) -> Json:
        choice = self._generation.choices[event.choice]
        return self._head(event) | {
            "model": self._model_name,
            "generation_settings": self._settings(),
            "prompt": await self._prompt_text(event.choice),
            "has_new_line": event.choice in self._with_new_line,
            "truncated": choice.is_context_full,
            "stop_type": STOP_TYPES[choice.ending],
            "stopping_word": choice.stop_string or "",
            "tokens_cached": choice.num_stored_tokens,
            "timings": to_builtins(self._generation.timings(event)),
        }

    def _settings(self) -> Json:
        options, format = self._request.options, self._request.rules.output_format
        return describe_settings(options, self._client.model()) | {
            "stop": options.stop,
            "grammar": format.source if format and format.kind == "gbnf" else "",
            "logit_bias": [{"token": t, "bias": bias} for t, bias in options.logit_bias.items()],
            "n_probs": self._request.logprobs or 0,
            "stream": self._delivery.stream,
            "timings_per_token": self._delivery.timings_per_token,
        }

    async def _prompt_text(self, choice: int) -> str:
        assert not isinstance(self._request.prompts, Chat)
        prompt = self._request.prompts[choice // self._request.options.n]
        if isinstance(prompt, str):
            return prompt
        pieces = await self._client.tokenizers().decode("prompt", prompt)
        return b"".join(pieces).decode(errors="replace")

    def _select(self, result: Json) -> Json:
        """`a/b` reaches inside, and a path that leads nowhere is left out."""
        if not self._extras.response_fields:
            return result
        found = {}
        for path in self._extras.response_fields:
            value: Any = result
            for name in path.split("/"):
                value = value.get(name) if isinstance(value, dict) else None
            if value is not None:
                found[path] = value
        return found


def _probabilities(entries: list[TokenLogprobs]) -> list[Json]:
    def describe(token: int, piece: bytes, logprob: float | None) -> Json:
        text = piece.decode(errors="ignore")
        return {"id": token, "token": text, "bytes": list(piece), "logprob": logprob}

    return [
        describe(entry.token, entry.piece, entry.logprob)
        | {"top_logprobs": [describe(*other) for other in entry.top]}
        for entry in entries
    ]
