"""gpt-oss's replies through every API, from a folder whose end tokens are wrong for Harmony."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.family_templates import FAMILY_REPLIES, HARMONY
from tests.support.scripted import ScriptedServer
from tests.support.tiny_tokenizer import TOKENIZER

MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"]
QUESTION = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {}}
ARGUMENTS = {"a": "8", "z": 7}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source = TOKENIZER.to_str()
    for byte, marker in enumerate(MARKERS):  # in the place of unused tokens, to fit the model
        source = source.replace(f"<0x{byte:02X}>", marker)
    folder, tokenizer = tmp_path_factory.mktemp("harmony"), Tokenizer.from_str(source)
    tokenizer.add_special_tokens(MARKERS)
    (folder / "chat_template.jinja").write_text(HARMONY)
    with ScriptedServer(folder, "--max-seq-len-override", 2048, tokenizer=tokenizer) as server:
        server.say(tokenizer.encode(FAMILY_REPLIES["harmony"] + "<|call|>").ids[1:])
        yield server.wait_ready()


def test_chat(server):
    tools = [{"type": "function", "function": {"name": "f"}}]
    (choice,) = server.chat(QUESTION, tools=tools, max_tokens=500)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == (
        "Hm.",
        "tool_calls",
    )
    assert json.loads(call["function"]["arguments"]) == ARGUMENTS


def test_messages(server):
    body = {"model": "any", "messages": QUESTION, "max_tokens": 2000}
    body |= {"thinking": {"type": "adaptive"}, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    reply = server.post("/v1/messages", body)
    thought, call = reply["content"]
    assert (thought["thinking"], call["input"], reply["stop_reason"]) == (
        "Hm.",
        ARGUMENTS,
        "tool_use",
    )


def test_responses(server):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}]
    thought, call = server.post("/v1/responses", {"input": "Hi", "tools": tools})["output"]
    assert (thought["content"][0]["text"], json.loads(call["arguments"])) == ("Hm.", ARGUMENTS)
