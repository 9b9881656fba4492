"""A small SentencePiece-style tokenizer, laid out like Llama 2's."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CONTROLS = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>"]
WORDS = ["▁The", "▁cat", "▁sat", "▁red", "▁blue", "▁moon", ".\n"]
BOS, EOS, TURN, END = 1, 2, 3, 4
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)


def _build():
    letters = "▁.\n" + string.ascii_letters + string.digits
    merges = [(word[:i], word[i]) for word in WORDS for i in range(1, len(word))]
    pieces = [*CONTROLS, *(f"<0x{b:02X}>" for b in range(256)), *letters, *map("".join, merges)]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


TOKENIZER = _build()
VOCAB_SIZE = TOKENIZER.get_vocab_size()


def tokens_of(text):
    """As the text would be encoded in the middle of a longer one."""
    return TOKENIZER.encode(f"<s>{text}", add_special_tokens=False).ids[1:]


def write_tokenizer(folder, **generation_config):
    TOKENIZER.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder
