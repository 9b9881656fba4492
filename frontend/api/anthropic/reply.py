"""Sends a generation as the reply of /v1/messages."""

import secrets

from msgspec import json

from ....ipc.replies import CallPart, ReasoningPart
from ...client.generation import Event, Generation
from ...errors import ApiError
from ...http.wire import Json
from ..common.blocks import Block, BlockReply
from .errors import error_body
from .signatures import sign


class MessageReply(BlockReply):
    ping = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model_name: str, generation: Generation, omits_thinking: bool) -> None:
        super().__init__(generation)
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._omits_thinking = omits_thinking
        self._blocks: list[Block] = []

    def on_prompt_computed(self) -> list[Json]:
        """No sooner, since the usage tells what was found in the cache."""
        usage = self._input_usage() | {"output_tokens": 0}
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | rest}]

    def on_open(self, block: Block) -> list[Json]:
        self._blocks.append(block)
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def on_piece(self, block: Block, text: str) -> list[Json]:
        if isinstance(block.first, CallPart):
            return [_delta(block, "input_json_delta", partial_json=text)]
        if isinstance(block.first, ReasoningPart):
            return [] if self._omits_thinking else [_delta(block, "thinking_delta", thinking=text)]
        return [_delta(block, "text_delta", text=text)]

    def on_close(self, block: Block, is_cut_short: bool) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if isinstance(block.first, ReasoningPart):
            signature = self._content(block)["signature"]
            return [_delta(block, "signature_delta", signature=signature), stop]
        return [stop]

    def on_end(self, last: Event) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._ending(last), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def on_error(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self, last: Event) -> Json:
        content = [self._content(block) for block in self._blocks]
        return self._head | {"content": content} | self._ending(last) | {"usage": self._usage()}

    def _content(self, block: Block) -> Json:
        """As far as the block has come."""
        first, text = block.first, block.text
        if isinstance(first, CallPart):
            return {"type": "tool_use", "id": first.id, "name": first.name, "input": _input(text)}
        if isinstance(first, ReasoningPart):
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": text and sign(omitted)}
        return {"type": "text", "text": text}

    def _ending(self, last: Event) -> Json:
        (choice,) = self._generation.choices
        if last.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if choice.ending == "limit":
            reason = "model_context_window_exceeded" if choice.is_context_full else "max_tokens"
        else:
            reason = "end_turn" if choice.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def _usage(self) -> Json:
        return self._input_usage() | {
            "output_tokens": self._generation.num_completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._generation.num_reasoning_tokens},
        }

    def _input_usage(self) -> Json:
        """The three add up to the prompt."""
        generation = self._generation
        read = generation.num_cached_tokens
        stored = min(generation.num_marked_tokens, generation.choices[0].num_stored_tokens)
        created = max(stored - read, 0)
        return {
            "input_tokens": generation.num_prompt_tokens - read - created,
            "cache_creation_input_tokens": created,
            "cache_read_input_tokens": read,
        }


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _input(arguments: str) -> Json:
    """It must be an object, even if the model wrote none or was cut short."""
    try:
        return json.decode(arguments, type=Json)
    except (ValueError, RecursionError):
        return {}
