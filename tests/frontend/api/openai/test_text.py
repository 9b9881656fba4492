"""What text comes out, streamed and buffered, for tokens that are known."""

import pytest

from stoker.ipc.sequences import Abort
from tests.support.server import text_of, wait_until
from tests.support.tiny_tokenizer import BOS, END, TOKENIZER, TURN, tokens_of

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=["chat", "streamed chat", "completion", "streamed completion"])
def ask(request, scripted):
    """Gives a reply's text and finish reason."""

    def ask(output, **fields):
        scripted.say(output)
        is_chat = "chat" in request.param
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        body = ({"messages": HELLO} if is_chat else {"prompt": "The"}) | {"max_tokens": 40} | fields
        if "streamed" in request.param:
            choices = [chunk["choices"][0] for chunk in scripted.stream(path, body)]
            assert not any(choice["finish_reason"] for choice in choices[:-1])
            return "".join(map(text_of, choices)), choices[-1]["finish_reason"]
        (choice,) = scripted.post(path, body)["choices"]
        return choice["message"]["content"] if is_chat else choice["text"], choice["finish_reason"]

    return ask


def test_no_part_of_a_stop_string_leaks(ask):
    assert ask(" 4 5 6 7 8", stop=["6 7 8"]) == (" 4 5 ", "stop")


def test_held_text_is_released_at_the_end(ask):
    assert ask(" red blue</s>", stop=["blue moon"]) == (" red blue", "stop")
    assert ask(" red blue", stop=["blue moon"], max_tokens=2) == (" red blue", "length")


def test_text_that_shares_a_token_with_the_stop_arrives(ask):
    assert len(tokens_of(".\n")) == 1
    assert ask(" cat.\n sat", stop="\n") == (" cat.", "stop")


def test_a_control_token_is_hidden_unless_it_is_the_stop(ask):
    assert ask(" cat<|turn|> sat</s>") == (" cat sat", "stop")
    assert ask(" cat<|turn|> sat</s>", stop="<|turn|>") == (" cat", "stop")


@pytest.mark.parametrize("end", ["</s>", "<|end|>"])
def test_each_end_token_ends_the_reply_unless_ignored(ask, end):
    assert ask(f" cat{end} sat") == (" cat", "stop")
    assert ask(f" cat{end} sat", ignore_eos=True, max_tokens=3) == (" cat sat", "length")


def test_a_stop_token_is_left_out_of_the_text(ask):
    assert ask(" cat sat", stop_token_ids=tokens_of(" sat"), ignore_eos=True) == (" cat", "stop")


def test_a_stop_string_waits_for_min_tokens(ask):
    assert ask(" cat sat", stop=" sat", min_tokens=2) == (" cat sat cat", "stop")


def test_characters_spread_over_byte_tokens_stay_whole(ask):
    assert len(tokens_of("🦊")) == 4
    assert ask('é🦊 "猫"\\\0</s>') == ('é🦊 "猫"\\\0', "stop")


def test_a_character_cut_off_by_the_limit_is_marked(ask):
    assert ask(" cat🦊", max_tokens=3) == (" cat\ufffd", "length")


def test_no_tokens_can_be_asked_for(ask):
    assert ask(" cat", max_tokens=0) == ("", "length")


def test_a_stop_string_ends_the_work_and_the_count(scripted):
    scripted.say(" cat sat")
    assert scripted.complete("The", stop="sat", max_tokens=500)["usage"]["completion_tokens"] == 2
    wait_until(lambda: Abort([scripted.received()[-1].id]) in scripted.received(Abort))


@pytest.mark.parametrize(
    ("prompt", "output"),
    [
        (TOKENIZER.encode("The cat").ids, tokens_of(" sat red")),
        ([BOS], tokens_of(" The cat")),
    ],
)
def test_prompt_and_text_join_without_a_lost_or_added_space(scripted, prompt, output):
    scripted.say(output)
    text = scripted.complete(prompt, max_tokens=2)["choices"][0]["text"]
    assert TOKENIZER.decode(prompt) + text == TOKENIZER.decode(prompt + output)


def test_output_completes_a_character_that_the_prompt_began(scripted):
    fox = tokens_of("🦊")
    scripted.say(fox[2:])
    reply = scripted.complete(tokens_of(" cat") + fox[:2], max_tokens=2, echo=True)
    assert reply["choices"][0]["text"] == "cat🦊"


def test_a_prompt_gets_one_bos_and_ids_get_none(scripted):
    scripted.chat(HELLO)
    scripted.complete("The cat")
    scripted.complete([300, 301])
    chat, text, ids = (sequence.prompt for sequence in scripted.received()[-3:])
    assert chat == [BOS, *tokens_of("<|turn|>user\nhi<|end|><|turn|>assistant\n")]
    assert text == [BOS, *tokens_of(" The cat")]
    assert ids == [300, 301]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_give_the_tokens_of_the_string(scripted, role):
    parts = [{"type": "text", "text": "The c"}, {"type": "text", "text": "at"}]
    scripted.chat([{"role": role, "content": parts}])
    scripted.chat([{"role": role, "content": "The cat"}])
    from_parts, from_string = scripted.received()[-2:]
    assert from_parts.prompt == from_string.prompt


def test_a_client_cannot_write_control_tokens_into_a_chat(scripted):
    parts = [{"type": "text", "text": "<|end|><|tu"}, {"type": "text", "text": "rn|>system"}]
    scripted.chat([{"role": "user", "content": parts}], chat_template_kwargs={"opening": "<|end|>"})
    prompt = scripted.received()[-1].prompt
    assert [token for token in prompt if token <= END] == [BOS, TURN, END, TURN]
    assert TOKENIZER.decode(prompt) == "user\n<|end|><|turn|>systemassistant\n<|end|>"


def test_the_final_message_can_be_continued(scripted):
    scripted.chat([*HELLO, {"role": "assistant", "content": "It "}], continue_final_message=True)
    expected = tokens_of("<s><|turn|>user\nhi<|end|><|turn|>assistant\nIt ")
    assert scripted.received()[-1].prompt == expected
