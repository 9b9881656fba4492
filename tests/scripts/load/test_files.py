import pytest

from stoker.scripts.client.errors import CommandError
from stoker.scripts.load.files import check_outputs, read_lines
from stoker.scripts.load.workloads.scenarios import Span
from stoker.scripts.load.workloads.trace import read_trace


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lines_are_read_however_they_were_saved(tmp_path, encoding, line_end):
    path = tmp_path / "questions"
    path.write_bytes(line_end.join(["Café? ", "", " \t", "a\u2028b"]).encode(encoding))
    assert read_lines(path) == {1: "Café?", 4: "a\u2028b"}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a\0"}', "not a text file"),
        (b'{"prompt": "a"},', "one JSON object on each line"),
        (b'"a"', "Expected `object`"),
        (b'{"text": "a"}', "exactly one of"),
        (b'{"prompt": "a", "prompt_tokens": 5}', "exactly one of"),
        (b'{"prompt": "a", "output_tokens": 0}', "output_tokens"),
        (b'{"prompt": "a", "output_tokens": 1, "max_tokens": 2}', "give one"),
        (b'{"prompt": "a", "timestamp": 1}', "every line"),
        (b'{"prompt": "a", "timestamp": "nan"}', "timestamp"),
        (b'{"messages": [{"content": "a"}]}', "role"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, problem):
    path = tmp_path / "trace"
    path.write_bytes(b'\xef\xbb\xbf{"prompt": "fine"}\r\n\r\n' + line)
    with pytest.raises(CommandError, match=f"line 3: .*{problem}"):
        read_trace(path, "chat", Span(1, 1), is_swept=False)


def test_checking_outputs_changes_no_file(tmp_path):
    (old := tmp_path / "old").write_text("kept")
    check_outputs({"--json": old, "--html": tmp_path / "new"}, None)
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "kept")
