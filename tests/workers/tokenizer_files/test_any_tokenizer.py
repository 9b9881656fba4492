"""Whatever a folder's tokenizer files say, ids, text and chats are those of transformers."""

import json
import random

import pytest
from transformers import AutoTokenizer

from stoker.hub.files import files_at
from stoker.ipc.errors import StartupError
from stoker.ipc.prompts import Chat, PreparePrompt, Tool
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate
from stoker.ipc.settings import EngineSettings
from stoker.workers.chat.template import ChatTemplate
from stoker.workers.detokenize.text_stream import TextStream
from stoker.workers.prompts.prompt_encoder import PromptEncoder
from stoker.workers.tokenizer_files.files import TextFiles
from stoker.workers.tokens.vocabulary import Vocabulary
from tests.support.tokenizer_folders import LAYOUTS, write_folder

PLAIN = ["the cat", " sat", " ", "  ", "\n", "\n    return 1", "1234", "I'll", "e\u0301 猫🦊", "."]
TAGS = ["<think>", "é!", "<turn>", "<|more|>", "<image>", "[PAD]", "<s>", "</s>", "<eos>"]
FUNCTION = {"name": "f", "description": "é", "parameters": {"type": "object"}}
TOOL = Tool("f", "é", json.dumps(FUNCTION["parameters"]).encode())


def streamed(vocabulary, ids):
    stream = TextStream(
        vocabulary, Generate(id=0, prompt=[], max_tokens=99, sampling=Sampling(seed=0))
    )
    return "".join(map(stream.push, ids))


def check_folder(folder, rng):
    oracle = AutoTokenizer.from_pretrained(folder)
    files = TextFiles(EngineSettings(model_path=str(folder)))
    written = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    assert set(files_at(folder, with_weights=False).documents) == written
    encoder, vocabulary = files.encoder(), Vocabulary(files.tokenizer_json())
    assert files.special_tokens() == oracle.special_tokens_map
    for _ in range(25):
        text = "".join(rng.choices(PLAIN + TAGS, k=rng.randint(1, 6)))
        ids = oracle.encode(text)
        assert encoder.encode(text) == ids, text
        # transformers takes the "é" of an added token for a byte, and shows half a character.
        expected = oracle.decode(ids, skip_special_tokens=True).replace("\ufffd!", "é!")
        assert streamed(vocabulary, ids) == expected, text

    plain, for_tools = (
        s and ChatTemplate(s, files.special_tokens()) for s in files.chat_templates()
    )
    prompts = PromptEncoder(encoder, plain, tool_template=for_tools)
    assert bool(for_tools) == isinstance(oracle.chat_template, dict)
    for tools in [[], [TOOL]] if for_tools else [[]]:
        texts = ("".join(rng.choices(PLAIN, k=3)) for _ in range(2))
        messages = [{"role": "user", "content": text} for text in texts]
        described = [{"type": "function", "function": FUNCTION} for _ in tools] or None
        expected = oracle.apply_chat_template(messages, described, return_dict=False)
        answer = prompts.answer(PreparePrompt(0, Chat(messages=messages, tools=tools), 8192))
        assert answer.prompts == [expected]


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: " ".join(map(str, layout)))
def test_a_folder_gives_the_ids_text_and_chats_of_transformers(tmp_path, layout, seeds):
    for seed in seeds:
        rng = random.Random(f"{layout} {seed}")
        check_folder(write_folder(tmp_path / str(seed), layout, rng), rng)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        ("tokenizer.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer.json", {"fast_tokenizer_files": ["tokenizer.4.json"]}, "fast_tokenizer_files"),
        ("vocab.json", {"tokenizer_class": "BartTokenizer"}, "tokenizer_class"),
        ("tokenizer.model", {"mask_token": {"content": "[M]", "single_word": True}}, "single_word"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(tmp_path, file, fields, cause):
    layout = next(each for each in LAYOUTS if each[:2] == (file, "llama"))
    write_folder(tmp_path, layout, random.Random(0))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(fields))
    with pytest.raises(StartupError, match=f"^.*{cause}.*$"):
        TextFiles(EngineSettings(model_path=str(tmp_path))).encoder()
