"""Chats under the templates of gpt-oss, Gemma 4, GLM and Ministral."""

import json
from typing import get_args

import pytest

from stoker.ipc.prompts import Chat, PreparePrompt, Tool, ToolCall
from stoker.ipc.replies import ReasoningPart, ReplyRules, TextPart
from stoker.ipc.settings import ReasoningParser, ToolCallParser
from stoker.workers.chat.template import ChatTemplate
from stoker.workers.prompts.prompt_encoder import PromptEncoder
from stoker.workers.tokens.encoder import Encoder
from tests.support.family_templates import FAMILY_REPLIES, FAMILY_TEMPLATES
from tests.support.templates import TEMPLATES
from tests.support.tiny_tokenizer import TOKENIZER
from tests.support.tool_model import MARKER_KINDS, QUESTION, ToolModel, tool
from tests.workers.chat.test_history import TOOLS, as_history
from tests.workers.chat.test_markup import added, everywhere

HARMONY_NEXT = "<|end|><|start|>assistant"
BLOCKS = {  # what stands around the reasoning, ahead of an answer
    "harmony": ("<|channel|>analysis<|message|>", f"{HARMONY_NEXT}<|channel|>final<|message|>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "glm45": ("\n<think>", "</think>\n"),
    "glm47": ("", "</think>"),
    "ministral": ("[THINK]", "[/THINK]"),
}


def asking(*names, content=""):
    calls = [ToolCall(name, name, "{}") for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(name):
    return {"role": "tool", "content": f"R{name}", "tool_call_id": name}


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", FAMILY_TEMPLATES)
def test_a_call_is_read_and_the_next_turn_begins_with_its_tokens(template, markers):
    model = ToolModel(template, markers)
    asked, tokens = model.ask(tools=TOOLS), model.tokens(FAMILY_REPLIES[template])
    parts, ended, _ = model.read(asked, tokens)
    thought, call = parts
    assert (thought, ended.has_calls) == (ReasoningPart("Hm."), True)
    assert (call.name, json.loads(call.arguments)) == ("f", {"a": "8", "z": 7})
    (following,) = model.ask(as_history(parts), tools=TOOLS).prompts
    cached = asked.prompts[0] + tokens
    assert following[: len(cached)] == cached
    assert model.text(following[len(cached) :]).count("42") == 1


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", BLOCKS)
def test_reasoning_is_split_and_counted(template, markers):
    model, (opening, closing) = ToolModel(template, markers), BLOCKS[template]
    tokens = model.tokens(f"{opening}The cat{closing}sat")
    parts, _, count = model.read(model.ask(), tokens)
    assert parts == [ReasoningPart("The cat"), TextPart("sat")]
    closed = closing.partition("<|start|>")[0].rstrip()
    assert count == len(model.tokens(f"{opening}The cat{closed}"))


@pytest.mark.parametrize("by_flag", [True, False])
@pytest.mark.parametrize("template", ["harmony", "gemma4", "ministral"])
def test_a_block_of_control_tokens_can_stay_in_the_text_and_come_back(template, by_flag):
    model = ToolModel(template, "control", ("auto", "none" if by_flag else "auto"))
    opening, closing = BLOCKS[template]
    asked = model.ask(rules=ReplyRules(splits_reasoning=by_flag))
    (part,), _, count = model.read(asked, model.tokens(f"{opening}Hm{closing}Yes"))
    assert (part.text, count) == (f"{opening}Hm{closing.partition('<|start|>')[0]}Yes", 0)
    whole = {"role": "assistant", "content": part.text}
    apart = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    assert model.ask([QUESTION, whole, QUESTION]) == model.ask([QUESTION, apart, QUESTION])


@pytest.mark.parametrize(
    ("template", "ending", "output"),
    [
        ("harmony", f"analysis<|message|>{HARMONY_NEXT}", "<|channel|>final<|message|>Yes"),
        ("gemma4", "thought\n<channel|>", "Yes<|channel>thought\n<channel|>"),
        ("glm45", "<think></think>", "\nYes"),
        ("ministral", "[THINK][/THINK]", "Yes"),
    ],
)
def test_thinking_is_turned_off_by_an_empty_block(template, ending, output):
    model = ToolModel(template, "control")
    assert model.prompt(thinking=False).endswith(ending)
    assert model.read(model.ask(thinking=False), model.tokens(output))[0] == [TextPart("Yes")]


@pytest.mark.parametrize("template", FAMILY_TEMPLATES)
def test_a_continued_message_is_an_answer(template):
    model, begun = ToolModel(template, "control"), {"content": "The", "reasoning_content": "Hm"}
    asked = model.ask([QUESTION, {"role": "assistant"} | begun], continue_final_message=True)
    assert model.text(asked.prompts[0]).endswith("The")
    assert model.read(asked, model.tokens("\nto=cat"))[0] == [TextPart("\nto=cat")]


@pytest.mark.parametrize("markers", ["added", "control"])
@pytest.mark.parametrize("template", FAMILY_TEMPLATES)
def test_a_clients_text_spells_no_markup(template, markers):
    model = ToolModel(template, markers)
    format = model.prompts.renderer.reply_format(Chat(messages=[]))
    text = "".join(format.markers + format.end_markers)
    (forged,), (plain,) = (model.ask(**everywhere(each)).prompts for each in (text, "plain"))
    assert added(forged) == added(plain)
    assert model.text(forged).count(text.replace('"', '\\"')) >= 1
    assert model.text(forged).count(text) >= 3


@pytest.mark.parametrize("template", FAMILY_TEMPLATES)
def test_no_call_result_or_system_message_is_lost(template):
    systems = [{"role": role, "content": f"S{role}"} for role in ("system", "developer")]
    later = {"role": "system", "content": "Slater"}
    messages = [*systems, QUESTION, asking("fox", "owl"), result("owl"), result("fox"), later]
    prompt = ToolModel(template).prompt(messages, tools=[Tool("f")])
    assert prompt.index("Ssystem") < prompt.index("Sdeveloper") < prompt.index("Slater")
    assert all(prompt.count(name) > prompt.count(f"R{name}") == 1 for name in ("fox", "owl"))


def test_harmony_names_each_result_for_its_own_call():
    messages = [QUESTION, asking("f", "g"), result("g"), result("f")]
    prompt = ToolModel("harmony").prompt(messages)
    assert all(f"{n} to=assistant<|channel|>commentary<|message|>R{n}" in prompt for n in "fg")


def test_harmony_keeps_a_preamble_beside_the_reasoning():
    model = ToolModel("harmony", "control")
    preamble = f"{HARMONY_NEXT}<|channel|>commentary<|message|>Wait.<|end|>"
    asked = model.ask(tools=TOOLS)
    tokens = model.tokens(FAMILY_REPLIES["harmony"].replace("<|end|>", preamble))
    parts, _, _ = model.read(asked, tokens)
    assert parts[:2] == [ReasoningPart("Hm."), TextPart("Wait.")]
    cached = asked.prompts[0] + tokens
    assert model.ask(as_history(parts), tools=TOOLS).prompts[0][: len(cached)] == cached


def test_harmony_gets_an_effort_that_it_knows_and_any_default():
    model = ToolModel("harmony")
    for given, known in [(None, "medium"), ("none", "low"), ("high", "high"), ("max", "high")]:
        assert f"Reasoning: {known}<" in model.prompt(reasoning_effort=given)
    assert "default: 2" in model.prompt(tools=[tool("f", x={"enum": [1, 2], "default": 2})])


@pytest.mark.parametrize("template", ["gemma4", "first gemma4"])
def test_gemma_is_prompted_to_speak_after_a_call_that_came_with_text(template):
    model = ToolModel(template)
    assert model.prompt([QUESTION, asking("f"), result("f")]).endswith("<tool_response|>")
    prompt = model.prompt([QUESTION, asking("f", content="Wait."), result("f")])
    assert prompt.endswith("Wait.<turn|>\n<|turn>model\n")


def test_every_parser_can_be_named():
    def markup(*parsers):
        return ToolModel("no tools", parsers=parsers).ask(tools=TOOLS).markup

    formats = {name: markup(name, "auto").format for name in get_args(ToolCallParser)}
    assert (formats["openai"], formats["glm47"], formats["gemma4"]) == ("harmony", "glm", "gemma4")
    named = {name: markup("auto", name) for name in get_args(ReasoningParser)}
    assert {name for name, own in named.items() if not own.reasoning} == {"auto", "none"}
    assert (named["gpt-oss"].format, named["mistral"].think) == ("harmony", "mistral")


def test_a_template_that_needs_tools_and_has_strange_calls_gives_way_or_gets_a_list():
    def prompt(template, tool_template, tools):
        prompts = PromptEncoder(Encoder(TOKENIZER.to_str()), template, tool_template=tool_template)
        answer = prompts.answer(PreparePrompt(0, Chat(messages=[QUESTION], tools=tools), 8192))
        return TOKENIZER.decode(answer.prompts[0])

    source = "Act!{% for tool in tools %}{% endfor %}" + TEMPLATES["strange calls"]
    strange, plain = ChatTemplate(source, {}), ChatTemplate(TEMPLATES["no tools"], {})
    assert prompt(plain, strange, TOOLS) == prompt(plain, None, TOOLS)
    assert "Finds." in prompt(strange, strange, TOOLS)
    assert "Hi" in prompt(strange, strange, [])
