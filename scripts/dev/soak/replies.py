"""Reads any API's reply, streamed or buffered, into one form that can be compared."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ...client.sse import SseReader
from .cases import CHAT, COMPLETIONS, MESSAGES, NATIVE, RESPONSES, Json


class BadReplyError(Exception):
    pass


@dataclass
class ParsedReply:
    texts: defaultdict[str, str] = field(default_factory=lambda: defaultdict(str))  # by part
    endings: dict[int, str] = field(default_factory=dict)  # by choice
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)

    def add(self, part: str, text: str | None) -> None:
        if text:
            self.texts[part] += text


def read_reply(path: str, status: int, content: bytes, is_stream: bool) -> ParsedReply:
    if status != 200:
        raise BadReplyError(f"status {status}: {content[:300].decode(errors='replace')}")
    documents = [event.data for event in SseReader().feed(content)] if is_stream else [content]
    if is_stream and path in (CHAT, COMPLETIONS) and documents[-1:] != [b"[DONE]"]:
        raise BadReplyError(f"the stream ended with {content[-300:]!r}")
    reply = ParsedReply()
    try:
        for document in (json.loads(data) for data in documents if data != b"[DONE]"):
            if document.get("error") or document.get("type") == "error":
                raise BadReplyError(f"the stream failed: {document}")
            _READERS[path](reply, document)
    except (ValueError, LookupError, TypeError) as error:
        raise BadReplyError(f"the reply is malformed: {error!r}") from None
    if not reply.endings:
        raise BadReplyError("the reply has no ending")
    return reply


def _openai(reply: ParsedReply, document: Json) -> None:
    for choice in document["choices"]:
        index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
        reply.add(f"text {index}", choice.get("text") or message.get("content"))
        for call in message.get("tool_calls") or []:
            function = call["function"]
            reply.add(f"calls {index}", function.get("name", "") + function.get("arguments", ""))
        if choice["finish_reason"]:
            reply.endings[index] = choice["finish_reason"]
    if usage := document.get("usage"):
        reply.prompt_tokens = usage["prompt_tokens"]
        reply.completion_tokens = usage["completion_tokens"]
        reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]


def _anthropic(reply: ParsedReply, document: Json) -> None:
    delta = document.get("delta", {})
    for block in document.get("content") or [document.get("content_block", delta)]:
        reply.add("text", block.get("text"))
        reply.add("calls", block.get("name"))
        reply.add("input", json.dumps(block["input"]) if block.get("input") else None)
        reply.add("unparsed input", block.get("partial_json"))
    if document["type"] == "content_block_stop":
        try:  # a buffered reply has the arguments parsed, and none if they were cut short
            arguments = json.loads(reply.texts.pop("unparsed input", ""))
        except ValueError:
            arguments = None
        reply.add("input", json.dumps(arguments) if arguments else None)
    if reason := document.get("stop_reason") or delta.get("stop_reason"):
        usage, reply.endings[0] = document["usage"], reason
        reply.cached_tokens = usage["cache_read_input_tokens"]
        computed = usage["input_tokens"] + usage["cache_creation_input_tokens"]
        reply.prompt_tokens = reply.cached_tokens + computed
        reply.completion_tokens = usage["output_tokens"]


def _responses(reply: ParsedReply, document: Json) -> None:
    """A stream's text is taken from its deltas, and not from the copy in its last event."""
    kind = document.get("type")
    for item in [document["item"]] if kind == "response.output_item.added" else []:
        reply.add("calls", item.get("name"))
    for item in document.get("output", []):
        reply.add("calls", item.get("name", "") + item.get("arguments", ""))
        reply.add("text", "".join(part["text"] for part in item.get("content", [])))
    if "delta" in document:
        reply.add("text" if kind == "response.output_text.delta" else "calls", document["delta"])
    response = document.get("response", document)
    if usage := response.get("usage"):
        reply.endings[0] = response["status"]
        reply.prompt_tokens, reply.completion_tokens = usage["input_tokens"], usage["output_tokens"]
        reply.cached_tokens = usage["input_tokens_details"]["cached_tokens"]


def _llama_cpp(reply: ParsedReply, document: Json) -> None:
    reply.add("text", document["content"])
    if document["stop"]:
        reply.endings[0] = document["stop_type"] + document["stopping_word"]
        reply.prompt_tokens = document["tokens_evaluated"]
        reply.completion_tokens = document["tokens_predicted"]
        reply.cached_tokens = document["timings"]["cache_n"]


_READERS: dict[str, Callable[[ParsedReply, Json], None]] = {
    CHAT: _openai,
    COMPLETIONS: _openai,
    MESSAGES: _anthropic,
    RESPONSES: _responses,
    NATIVE: _llama_cpp,
}
