"""Sends a generation as the reply of /v1/chat/completions."""

from ....ipc.replies import ArgumentsPart, CallPart, Part, ReasoningPart, TextPart
from ....ipc.text import TokenLogprobs
from ...client.generation import Event
from ...http.pieces import lazily
from ...http.wire import Json
from .reply import OpenAIReply, token_text


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, event: Event) -> Json:
        return {
            "index": event.choice,
            "message": _message(event),
            "logprobs": None if self._request.logprobs is None else _logprobs(event),
            "finish_reason": event.finish_reason,
        }

    def opening_choices(self) -> list[Json]:
        # All at once, because the SDK needs the choices to appear in the order of their indices.
        delta = {"role": "assistant", "content": ""}
        return [_chunk_choice(choice, delta) for choice in range(len(self._generation.sequences))]

    def chunk_choices(self, event: Event) -> list[Json]:
        choices = [_chunk_choice(event.choice, _delta(part)) for part in event.all_parts]
        if event.logprobs:
            choices = choices or [_chunk_choice(event.choice, {"content": ""})]
            choices[0]["logprobs"] = _logprobs(event)
        if event.finish_reason:
            choices.append(_chunk_choice(event.choice, {}) | {"finish_reason": event.finish_reason})
        return choices


def _message(event: Event) -> Json:
    message: Json = {"role": "assistant", "content": event.text}
    parts = event.parts or []
    if reasoning := "".join(part.text for part in parts if isinstance(part, ReasoningPart)):
        message["reasoning_content"] = reasoning
    if calls := [_call(part) for part in parts if isinstance(part, CallPart)]:
        message |= {"content": event.text or None, "tool_calls": calls}
    return message


def _delta(part: Part) -> Json:
    match part:
        case TextPart():
            return {"content": part.text}
        case ReasoningPart():
            return {"reasoning_content": part.text}
        case CallPart():
            return {"tool_calls": [{"index": part.index} | _call(part)]}
        case ArgumentsPart():
            return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}


def _call(call: CallPart) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _chunk_choice(choice: int, delta: Json) -> Json:
    return {"index": choice, "delta": delta, "logprobs": None, "finish_reason": None}


def _logprobs(event: Event) -> Json:
    def describe(piece: bytes, logprob: float | None) -> Json:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    def with_top(entry: TokenLogprobs) -> Json:
        top = [describe(piece, logprob) for _, piece, logprob in entry.top]
        return describe(entry.piece, entry.logprob) | {"top_logprobs": top}

    return {"content": lazily(with_top, event.logprobs or ())}
