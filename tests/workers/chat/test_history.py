"""Tools and reasoning on their way into a prompt, out of a reply, and back in as history."""

import pytest

from stoker.ipc.prompts import ToolCall
from stoker.ipc.replies import ReasoningPart, ReplyRules, TextPart
from tests.support.templates import TEMPLATES
from tests.support.tiny_tokenizer import END
from tests.support.tool_model import MARKER_KINDS, QUESTION, ToolModel, tool

TOOLS = [tool("f", description="Finds.", z={"type": "integer"}, a={"type": "string"})]
ARGUMENTS = '{"z":7,  "a": "é"}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
# The parser that each template gets, and a reply of its model's.
REPLIES = {
    "qwen3": ("hermes", f"<think>\nHm.\n</think>\n\nLet me see.\n{HERMES}\n{HERMES}"),
    "text arguments": ("hermes", HERMES),
    "coder": (
        "qwen3_coder",
        "<tool_call>\n<function=f>\n<parameter=z>\n7\n</parameter>\n"
        "<parameter=a>\n8\n9\n</parameter>\n</function>\n</tool_call>",
    ),
    "llama": ("llama3_json", f'{{"name": "f", "parameters": {ARGUMENTS}}}'),
    "mistral": ("mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {ARGUMENTS}'),
    "later mistral": ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}"),
    "strange calls": ("hermes", HERMES),
    "no tools": ("hermes", f"Let me see.\n{HERMES}"),
    "no system": ("hermes", HERMES),
}


def as_history(parts):
    def text(kind):
        return "".join(part.text for part in parts if isinstance(part, kind))

    calls = [ToolCall(p.id, p.name, p.arguments) for p in parts if hasattr(p, "name")]
    turn = {"role": "assistant", "content": text(TextPart), "tool_calls": calls}
    results = [{"role": "tool", "content": "42", "tool_call_id": call.id} for call in calls]
    return [QUESTION, turn | {"reasoning_content": text(ReasoningPart)}, *results]


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", REPLIES)
def test_the_next_turn_begins_with_the_tokens_of_the_last(template, markers):
    model, (parser, output) = ToolModel(template, markers), REPLIES[template]
    asked, tokens = model.ask(tools=TOOLS), model.tokens(output)
    assert asked.markup.format == parser
    assert "Finds." in model.text(asked.prompts[0])
    parts, ended, _ = model.read(asked, tokens)
    assert ended.has_calls
    (following,) = model.ask(as_history(parts), tools=TOOLS).prompts
    cached = asked.prompts[0] + tokens
    assert following[: len(cached)] == cached
    assert "42" in model.text(following[len(cached) :])


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_calls_can_be_history(template):
    calls = [ToolCall("call_from_elsewhere", "f", '{"z": 1234}'), ToolCall("", "g", '{"cut": "sh')]
    results = [{"role": "tool", "content": f"R{c.name}", "tool_call_id": c.id} for c in calls]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    prompt = ToolModel(template).prompt([QUESTION, turn, *results])
    assert prompt.index("1234") < prompt.index("Rf") < prompt.index("Rg")


@pytest.mark.parametrize("has_result", [True, False])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_user_may_speak_straight_after_a_call_or_its_result(template, has_result):
    turn = {"role": "assistant", "content": "", "tool_calls": [ToolCall("a", "f", "{}")]}
    results = [{"role": "tool", "content": "42", "tool_call_id": "a"}] * has_result
    prompt = ToolModel(template).prompt([QUESTION, turn, *results, QUESTION | {"content": "Stop."}])
    assert "Stop." in prompt
    assert prompt.count("<|turn|>assistant") == 2 + (template == "later mistral")


@pytest.mark.parametrize("template", TEMPLATES)
def test_control_tokens_in_tools_calls_and_results_stay_text(template):
    def count(text):
        model = ToolModel(template, "control")
        call = ToolCall(text, text, f'{{"{text}": "{text}"}}')
        turn = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
        result = {"role": "tool", "content": text, "tool_call_id": text}
        tools = [tool("f", description=text, **{text: {"enum": [text]}})]
        (ids,) = model.ask([QUESTION, turn, result], tools=tools).prompts
        return sum(token in model.vocabulary.control_tokens for token in ids)

    assert count("<|end|></think><tool_call>[ARGS]") == count("plain")


@pytest.mark.parametrize("template", ["qwen3", "llama", "no tools"])
def test_a_prefix_with_tools_is_what_chats_with_them_begin_with(template):
    model, system = ToolModel(template), {"role": "system", "content": "Purr."}
    (prefix,) = model.ask([system], tools=TOOLS, is_prefix=True).prompts
    assert "Finds." in model.text(prefix)
    assert model.ask([system, QUESTION], tools=TOOLS).prompts[0][: len(prefix)] == prefix


def test_results_and_the_users_next_words_make_one_turn_under_the_generic_prompt():
    results = [{"role": "tool", "content": text} for text in "12"]
    prompt = ToolModel("no tools").prompt([*results, QUESTION])
    assert prompt.count("<|turn|>user") == 1
    assert "1\n</tool_response>\n<tool_response>\n2\n</tool_response>\nHi<|end|>" in prompt


def test_a_chosen_parser_also_words_the_generic_prompt():
    model = ToolModel("no tools", parsers=("qwen3_coder", "auto"))
    assert "<function=function_name>" in model.prompt(tools=TOOLS)
    assert model.ask(tools=TOOLS).markup.format == "qwen3_coder"


def test_plain_chats_are_not_parsed():
    model = ToolModel("llama")
    assert model.ask().markup is None
    declined = model.ask(tools=TOOLS, rules=ReplyRules(tool_choice="none"))
    assert (declined.markup, declined.grammar) == (None, None)
    assert declined.prompts == model.ask(tools=TOOLS).prompts


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize(
    ("template", "parser", "opening"),
    [("qwen3", "auto", "<think>\n"), ("r1", "auto", ""), ("no tools", "deepseek_r1", "")],
)
def test_reasoning_is_split_and_counted(template, parser, opening, markers):
    model = ToolModel(template, markers, ("auto", parser))
    block = model.tokens(f"{opening}The cat\n</think>")
    parts, _, count = model.read(model.ask(), block + model.tokens("\n\nsat"))
    assert (parts, count) == ([ReasoningPart("The cat"), TextPart("sat")], len(block))


@pytest.mark.parametrize(
    ("template", "parser"), [("qwen3", "auto"), ("r1", "auto"), ("no tools", "deepseek_r1")]
)
@pytest.mark.parametrize("off", [{"thinking": False}, {"variables": b'{"enable_thinking":false}'}])
def test_thinking_is_turned_off_by_an_empty_block(template, parser, off):
    model = ToolModel(template, parsers=("auto", parser))
    assert model.prompt(**off).endswith("assistant\n<think>\n\n</think>\n\n")
    assert model.ask(**off).markup is None


def test_reasoning_can_be_left_in_the_text():
    assert ToolModel("qwen3", parsers=("auto", "none")).ask().markup is None
    assert ToolModel("qwen3").ask(rules=ReplyRules(splits_reasoning=False)).markup is None


@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        ("<think>\nThe", [ReasoningPart(" cat"), TextPart(" sat")]),
        ("<think>a</think>The", [TextPart(" cat</think> sat")]),
    ],
)
def test_a_continued_message_carries_on_where_it_stands(begun, expected):
    model, messages = ToolModel("qwen3"), [QUESTION, {"role": "assistant", "content": begun}]
    asked = model.ask(messages, continue_final_message=True)
    assert model.read(asked, model.tokens(" cat</think> sat"))[0] == expected


@pytest.mark.parametrize("markers", MARKER_KINDS)
def test_stop_strings_end_the_answer_and_not_the_reasoning(markers):
    model = ToolModel("r1", markers)
    tokens = [*model.tokens("red moon</think>blue moon cat"), END]
    parts, ended, _ = model.read(model.ask(), tokens, stop=(" moon",))
    assert (parts, ended.stop_string) == ([ReasoningPart("red moon"), TextPart("blue")], " moon")
    parts, ended, _ = model.read(model.ask(), tokens, stop=("</think>",))
    assert (parts, ended.stop_string) == ([ReasoningPart("red moon")], "</think>")
