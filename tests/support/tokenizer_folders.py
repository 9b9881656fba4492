"""Writes small tokenizer folders that vary as published ones do."""

import base64
import functools
import io
import json

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers.convert_slow_tokenizer import bytes_to_unicode, generate_merges
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

CORPUS = ["the cat sat on the mat.", "def f(x): return 1234 + x", "I'll go to a café, user"] * 3
INDENTS = ["▁" * length for length in range(2, 17)]  # Gemma's, which are added tokens
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}{{ image_token }}\n"
    "{{ m.content }}{{ eos_token }}{% endfor %}{{ pad_token }}{{ mask_token }}{{ unk_token }}"
)
TOOL_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<turn> {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)
# The file that holds the vocabulary, `model_type`, `tokenizer_class`, and how it splits a text.
LAYOUTS = [
    ("tokenizer.json", "llama", "PreTrainedTokenizerFast", "words"),
    ("tokenizer.json", "llama", "LlamaTokenizerFast", "words"),
    ("tokenizer.json", "qwen2", "LlamaTokenizerFast", "words"),
    ("tokenizer.json", "qwen3", "Qwen2Tokenizer", "words"),
    ("tokenizer.json", "llama", "LlamaTokenizer", "prepend"),
    ("tokenizer.json", "llama", "LlamaTokenizer", "metaspace"),
    ("tokenizer.json", "mistral", "LlamaTokenizer", "metaspace"),
    ("tokenizer.json", "mistral", "LlamaTokenizer", "prepend"),
    ("tokenizer.json", "gemma3_text", "GemmaTokenizer", "replace"),
    ("tokenizer.json", "gemma4", "GemmaTokenizer", "replace"),
    ("tokenizer.json", "phi3", "LlamaTokenizer", "prepend"),
    ("tokenizer.json", "mixtral", "LlamaTokenizer", "metaspace"),
    ("tokenizer.json", "qwen3_5", "Qwen2Tokenizer", "words"),
    ("vocab.json", "qwen2", "Qwen2Tokenizer", "words"),
    ("vocab.json", "qwen3_moe", None, "words"),
    ("vocab.json", "llama", "GPT2Tokenizer", "words"),
    ("tokenizer.model", "llama", "LlamaTokenizer", "prepend"),
    ("tokenizer.model", "llama", None, "prepend"),
    ("tokenizer.model", "mistral", "LlamaTokenizer", "prepend"),
    ("tokenizer.model", "gemma3_text", "GemmaTokenizer", "replace"),
    ("tekken.json", "mistral", None, "words"),
]


def write_folder(folder, layout, rng):
    file, model_type, tokenizer_class, steps = layout
    bos, eos = ("<bos>", "<eos>") if steps == "replace" else ("<s>", "</s>")
    tokenizer = _byte_level() if steps == "words" else _from_sentencepiece(steps, bos, eos)
    usual = ["<pad>", "<mask>"] if steps == "replace" else ["<|endoftext|>"]
    tokenizer.add_special_tokens(["<unk>", bos, eos, *usual])
    added = [_token("<turn>", True, rng), _token("<think>", False, rng), _token("é!", False, rng)]
    if steps == "replace":
        tokenizer.add_tokens(INDENTS)
        if file == "tokenizer.model":  # where a normalised token that strips is refused
            added = [token | {"normalized": False} for token in added]
    if rng.random() < 0.7:
        edge = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = TemplateProcessing(f"{bos} $A", None, edge)
    source = json.loads(tokenizer.to_str())
    for token in source["added_tokens"]:
        token["normalized"] = False
    own, size = source["added_tokens"], tokenizer.get_vocab_size()
    if file == "tekken.json":
        own, size = [], len(source["model"]["vocab"]) + 20
    added = [token | {"id": size + index} for index, token in enumerate(added)]
    listed = own + added
    source["added_tokens"] = own + added[: rng.randint(0, 3)]

    config = {"tokenizer_class": tokenizer_class} if tokenizer_class else {}
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}
    files |= _vocabulary_files(file, source, steps, bos, eos)
    for name in ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token"):
        is_usual = steps in ("prepend", "metaspace") or name.endswith("_token")
        if is_usual and rng.random() < 0.6:
            config[name] = rng.random() < 0.5
    if file == "tekken.json":  # Mistral's own library adds one, and transformers' converter none
        config.setdefault("add_bos_token", True)

    names = {"bos_token": bos, "eos_token": rng.choice([eos, eos, "<turn>"])}
    names |= rng.choice([{}, {"pad_token": None}, {"pad_token": "[PAD]"}, {"pad_token": eos}])
    if rng.random() < 0.6:
        config["added_tokens_decoder"] = {token["id"]: _without_id(token) for token in listed}
        config |= names
        files["special_tokens_map.json"] = {"eos_token": "<stale>"}
    else:
        files["added_tokens.json"] = {token["content"]: token["id"] for token in listed}
        files["special_tokens_map.json"] = {
            name: text and rng.choice([text, {"content": text, "normalized": False}])
            for name, text in names.items()
        }
        config |= rng.choice([{}, {"eos_token": {"__type": "AddedToken", "content": eos}}])
    config |= rng.choice(
        [
            {},
            {"extra_special_tokens": {}, "additional_special_tokens": ["<turn>", "<|more|>"]},
            {"extra_special_tokens": ["<|more|>"]},
            {"extra_special_tokens": {"image_token": "<image>"}},
            {"image_token": "<image>"},
        ]
    )
    _add_templates(files, rng)
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def _token(content, special, rng):
    edges = {name: rng.random() < 0.2 for name in ("lstrip", "rstrip")}
    flags = {"special": special, "normalized": not special and rng.random() < 0.5}
    return {"content": content, "single_word": False} | edges | flags


def _without_id(token):
    return {name: value for name, value in token.items() if name != "id"}


def _add_templates(files, rng):
    config = files["tokenizer_config.json"]
    named = {"tool_use": TOOL_TEMPLATE, "default": TEMPLATE, "rag": "no"}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    config["chat_template"] = rng.choice([TEMPLATE, listed])
    if rng.random() < 0.5:
        files["chat_template.jinja"] = f"in a file\r\n{TEMPLATE}\r\n"
        if rng.random() < 0.5:
            files["additional_chat_templates/tool_use.jinja"] = f"in a file {TOOL_TEMPLATE}"


def _vocabulary_files(file, source, steps, bos, eos):
    vocab, merges = source["model"]["vocab"], source["model"]["merges"]
    if file == "vocab.json":
        lines = ["#version: 0.2", *map(" ".join, merges), ""]
        return {file: vocab, "merges.txt": "\n".join(lines)}
    if file == "tekken.json":
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        words = [base64.b64encode(bytes(map(byte_of.get, word))).decode() for word in vocab]
        sizes = {"default_vocab_size": len(words) + 20, "default_num_special_tokens": 20}
        ranked = [{"rank": rank, "token_bytes": word} for rank, word in enumerate(words)]
        controls = [{"rank": i, "token_str": t} for i, t in enumerate(["<unk>", bos, eos])]
        config = {"pattern": PRETOKENIZE_REGEX} | sizes
        return {file: {"config": config, "vocab": ranked, "special_tokens": controls}}
    return {file: source if file == "tokenizer.json" else _sentencepiece(steps, bos, eos)}


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes  # so that some merges span two words, and the cuts show
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer


@functools.cache
def _sentencepiece(steps, bos, eos):
    model, is_gemma = io.BytesIO(), steps == "replace"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        bos_piece=bos,
        eos_piece=eos,
        control_symbols=["<pad>"] if is_gemma else [],
        user_defined_symbols=["<mask>", *INDENTS] if is_gemma else [],
        add_dummy_prefix=not is_gemma,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _from_sentencepiece(steps, bos, eos):
    model = sentencepiece.SentencePieceProcessor(model_proto=_sentencepiece(steps, bos, eos))
    vocab = {model.id_to_piece(token): token for token in range(len(model))}
    bpe = models.BPE(vocab, generate_merges(vocab), unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(bpe)
    if steps == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        first = [normalizers.Prepend("▁")] if steps == "prepend" else []
        tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
    last = [] if steps == "replace" else [decoders.Strip(" ", 1)]
    spaces = decoders.Replace("▁", " ")
    tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), *last])
    return tokenizer
