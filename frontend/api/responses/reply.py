"""Sends a generation as the reply of /v1/responses."""

import itertools
import secrets
import time
from typing import Any, NamedTuple

from msgspec import Raw, json

from ....ipc.replies import CallPart, ReasoningPart
from ...client.generation import Event, Generation
from ...errors import ApiError
from ...http.wire import Json, convert
from ..common.blocks import BlockReply, ContentBlock
from .tools import Tools

# A response repeats these fields of its request, or else their defaults.
REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
    "user": None,
}


class ReplyOptions(NamedTuple):
    repeated: dict[str, Raw]  # as JSON, in which the garbage collector has nothing to walk
    namespaces: dict[str, str]


def parse_reply_options(fields: Json) -> ReplyOptions:
    repeated = {name: Raw(json.encode(fields.get(name, usual))) for name, usual in REPEATED.items()}
    return ReplyOptions(repeated, convert(fields, Tools).namespaces())


class ResponseReply(BlockReply):
    def __init__(self, model_name: str, generation: Generation, options: ReplyOptions) -> None:
        super().__init__(generation)
        self._key = secrets.token_hex(12)
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        } | options.repeated
        self._namespaces = options.namespaces
        self._output: list[Json] = []
        self._numbers = itertools.count()

    def on_accepted(self) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def on_open(self, block: ContentBlock) -> list[Json]:
        item = self._item(block, "in_progress")
        added = self._event("output_item.added", output_index=block.index, item=item)
        if isinstance(block.first, CallPart):
            return [added]
        return [added, self._within(block, "content_part.added", part=_part(block))]

    def on_piece(self, block: ContentBlock, text: str) -> list[Json]:
        return [self._of_text(block, "delta", delta=text)]

    def on_close(self, block: ContentBlock, is_cut_short: bool) -> list[Json]:
        item = self._item(block, "incomplete" if is_cut_short else "completed")
        self._output.append(item)
        if isinstance(block.first, CallPart):
            events = [self._of_text(block, "done", arguments=block.text, name=item["name"])]
        else:
            events = [
                self._of_text(block, "done", text=block.text),
                self._within(block, "content_part.done", part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def on_finish(self, last: Event) -> list[Json]:
        response = self.whole(last)
        return [self._event(response["status"], response=response)]

    def on_error(self, error: ApiError) -> list[Json]:
        """The SDK raises on the first event, and Codex reads only the second."""
        cause = {"code": "server_error", "message": str(error)}
        first = self._event("error", param=None, **cause, **error.body()) | {"type": "error"}
        failed = self._head | {"status": "failed", "output": self._output, "error": cause}
        return [first, self._event("failed", response=failed)]

    def whole(self, last: Event) -> Json:
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if last.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._head | ending | {"output": self._output, "usage": self._usage()}

    def _item(self, block: ContentBlock, status: str) -> Json:
        first, head = block.first, {"id": self._item_id(block), "status": status}
        if isinstance(first, CallPart):
            names = {"name": first.name}
            if namespace := self._namespaces.get(first.name):
                names = {"namespace": namespace, "name": first.name[len(namespace) + 1 :]}
            call = {"type": "function_call", "call_id": first.id, "arguments": block.text}
            return head | call | names
        content = [_part(block)] if block.pieces else []
        if isinstance(first, ReasoningPart):
            return {**head, "type": "reasoning", "summary": [], "content": content}
        return {**head, "type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: ContentBlock) -> str:
        prefix = {CallPart: "fc", ReasoningPart: "rs"}.get(type(block.first), "msg")
        return f"{prefix}_{self._key}{block.index}"

    def _of_text(self, block: ContentBlock, stage: str, **fields: Any) -> Json:
        if isinstance(block.first, CallPart):
            return self._within(block, f"function_call_arguments.{stage}", **fields)
        if isinstance(block.first, ReasoningPart):
            return self._within(block, f"reasoning_text.{stage}", **fields)
        return self._within(block, f"output_text.{stage}", logprobs=[], **fields)

    def _within(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        if not isinstance(block.first, CallPart):
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> Json:
        generation = self._generation
        total, cached = generation.num_prompt_tokens, generation.num_cached_tokens
        written = max(min(generation.sequences[0].num_stored_tokens, total) - cached, 0)
        return {
            "input_tokens": total,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens": generation.num_completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
            "total_tokens": total + generation.num_completion_tokens,
        }


def _part(block: ContentBlock) -> Json:
    if isinstance(block.first, ReasoningPart):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
