import re
from collections import Counter

from aiohttp import web


def test_every_question_is_asked_under_the_one_system_prompt(tool, mock, tmp_path):
    (path := tmp_path / "questions").write_text("One?\n\nTwo?\nThree?")
    status, output, _ = tool("parallel", "-np 2 -ns 6 -n 4 --top-k 1 -pps -p Brief. -f", path)
    chats = Counter(tuple(each["content"] for each in body["messages"]) for body in mock.bodies)
    assert chats == {("Brief.", question): 2 for question in ("One?", "Two?", "Three?")}
    assert (status, mock.bodies[0]["top_k"]) == (0, 1)
    assert output.count("Answer:   cat cat cat cat\n") == 6
    totals = re.findall(r"(Prompt|cached|Generated) +(\d+)", output)
    assert totals == [("Prompt", "84"), ("cached", "18"), ("Generated", "24")]


def test_completions_get_a_labelled_prompt(tool, mock):
    _, output, _ = tool("parallel", "-ns 8 -n 1 --junk 3 -p Brief. --endpoint completions")
    for body in mock.bodies:
        form = r"Brief\.\n(User: .*\nAssistant: .*\n){0,2}User: (.*)\nAssistant:"
        assert f"Question: {re.fullmatch(form, body['prompt'])[2]}\n" in output
    assert len({body["prompt"].count("User:") for body in mock.bodies}) > 1


def test_an_answer_cannot_drive_the_terminal(tool, mock):
    mock.word = "[bold]:smile:\x1b]0;title\x07\r\x9b"
    assert r"[bold]:smile:\x1b]0;title\x07\r\x9b" in tool("parallel", "-ns 1 -n 1")[1]


def test_failures_are_shown_and_set_the_status(tool, mock):
    async def refuse(*_):
        return web.json_response({"detail": "too busy"}, status=503)

    mock.behave = refuse
    status, output, _ = tool("parallel", "-ns 2")
    assert status == 1
    assert "2 x HTTP 503: too busy" in output


def test_a_servers_flag_is_not_mistaken_for_one_of_ours(tool):
    status, _, errors = tool("parallel", "-fa on")
    assert status == 2
    assert "unrecognized arguments: -fa on" in errors
