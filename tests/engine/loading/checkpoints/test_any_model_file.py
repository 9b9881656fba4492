"""However a model's files are spoilt, it runs or is refused in one line, in little memory."""

import json
import math
import random
import shutil
import tracemalloc
from contextlib import contextmanager

import gguf
import pytest

from stoker.engine.models.registry import FAMILIES
from stoker.ipc.errors import MAX_CHARACTERS, StartupError
from stoker.ipc.settings import EngineSettings
from stoker.workers.chat.template import ChatTemplate
from stoker.workers.tokenizer_files.files import TextFiles
from stoker.workers.tokens.vocabulary import Vocabulary
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score
from tests.support.gguf_files import convert
from tests.support.mutations import damaged, seeds, spoilt_json
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, VOCAB_SIZE, write_tokenizer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MAX_BYTES = 50 * 10**6
SIZES = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "vocab_size": VOCAB_SIZE}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 32}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 512}
OPTIONAL = [
    {
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
        | ORIGINAL
    },
    {"rope_scaling": {"type": "yarn", "beta_fast": 32, "beta_slow": 1} | ORIGINAL},
    {"rope_scaling": {"type": "yarn", "mscale": 1, "mscale_all_dim": 1, "factor": 2}},
    {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2}},
    {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3},
    {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 3},
    {"quantization_config": None, "hidden_act": "silu", "partial_rotary_factor": 1.0},
    {"decoder_sparse_step": 1, "mlp_only_layers": [], "original_max_position_embeddings": 64},
]
TEXT_FILES = {
    "generation_config.json": {"eos_token_id": [2, 4], "do_sample": True, "temperature": 0.6}
    | {"top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1},
    "tokenizer_config.json": {
        "bos_token": "<s>",
        "eos_token": {"content": "</s>"},
        "chat_template": [{"name": "default", "template": CHAT_TEMPLATE}],
    },
    "special_tokens_map.json": {"unk_token": {"content": "<unk>"}, "pad_token": "<unk>"},
    "config.json": {"eos_token_id": 2, "vocab_size": VOCAB_SIZE},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp(n), n, **SIZES) for n in FAMILIES]


class Outcomes(set):
    @contextmanager
    def of(self, case):
        tracemalloc.start()
        try:
            try:
                yield
                self.add("read")
            except StartupError as refusal:
                self.add("refused")
                assert len(str(refusal)) <= MAX_CHARACTERS  # noqa: PT017
                assert str(refusal).isprintable()  # noqa: PT017
            assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
        except BaseException as error:
            error.add_note(f"with {case}")
            raise
        finally:
            tracemalloc.stop()


@pytest.fixture
def outcomes():
    seen = Outcomes()
    yield seen
    assert seen == {"read", "refused"}


def run(path):
    """The logprobs of a few tokens, as many as the context holds."""
    runner = load(path, num_tokens=64, threads=1, max_running_requests=1)
    return score(runner, [1, 9, 7, 8, 5][: runner.info.context_length])


def read_text(path):
    """What the tokenizer and the detokenizer do as they start."""
    files = TextFiles(EngineSettings(model_path=str(path)))
    encoder, special = files.encoder(), files.special_tokens()
    source = files.chat_templates().default
    assert all(isinstance(text, str) for text in [*special.values(), source or ""])
    if source:
        ChatTemplate(source, special)
    Vocabulary(files.tokenizer_json())
    return files.generation_config().defaults(encoder.token_id(special.get("eos_token", "")))


@seeds(1, 60)
def test_a_config_gives_a_model_that_runs_or_is_refused(models, tmp_path, outcomes, seed):
    rng = random.Random(seed)
    for model in models:
        shutil.copy(model / "model.safetensors", tmp_path)
        config = json.loads((model / "config.json").read_text())
        for _ in range(16):
            data = spoilt_json(rng, config | rng.choice(OPTIONAL))
            (tmp_path / "config.json").write_bytes(data)
            with outcomes.of(data):
                assert all(map(math.isfinite, run(tmp_path)))


@seeds(1, 60)
def test_the_files_about_text_are_read_or_refused(tmp_path, outcomes, seed):
    rng = random.Random(seed)
    for name, document in TEXT_FILES.items():
        write_tokenizer(tmp_path)
        for _ in range(25):
            data = spoilt_json(rng, document)
            (tmp_path / name).write_bytes(data)
            with outcomes.of((name, data)):
                defaults = read_text(tmp_path)
                assert all(0 <= token < 2**31 for token in defaults.end_tokens)
        (tmp_path / name).unlink()


@seeds(1, 60)
def test_spoilt_safetensors_or_their_index_are_read_or_refused(models, tmp_path, outcomes, seed):
    rng = random.Random(seed)
    shutil.copytree(rng.choice(models), tmp_path, dirs_exist_ok=True)
    expected, weights = run(tmp_path), (tmp_path / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(weights[:8], "little")
    index = {"metadata": {"total_size": 1}, "weight_map": {"lm_head.weight": "model.safetensors"}}
    for _ in range(15):
        header = spoilt_json(rng, json.loads(weights[8:start]))
        (tmp_path / "model.safetensors").unlink()  # the last model may still have it mapped
        data = len(header).to_bytes(8, "little") + header + weights[start:]
        (tmp_path / "model.safetensors").write_bytes(data)
        with outcomes.of(header):
            assert run(tmp_path) == expected
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors").write_bytes(weights)
    for _ in range(15):
        data = spoilt_json(rng, index)
        (tmp_path / "model.safetensors.index.json").write_bytes(data)
        with outcomes.of(data):
            assert run(tmp_path) == expected


@seeds(1, 120)
def test_a_spoilt_gguf_header_is_read_or_refused(models, tmp_path, outcomes, seed):
    rng, path = random.Random(seed), tmp_path / "spoilt.gguf"
    whole = convert(models[seed % len(models)], tmp_path / "whole.gguf", kind="Q8_0")
    reader, data = gguf.GGUFReader(whole), whole.read_bytes()
    # Damage lands on keys, types, counts and shapes rather than amid the vocabulary.
    entries = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:4])]
    for _ in range(25):
        entry = rng.choice(entries)
        start = entry.offset
        end = start + min(sum(part.nbytes for part in entry.parts), 80)
        change = damaged(rng, data[start:end])
        path.unlink(missing_ok=True)
        path.write_bytes(data[:start] + change + data[start + len(change) :])
        with outcomes.of((entry.name, change)):
            read_text(path)
        with outcomes.of((entry.name, change)):
            assert all(map(math.isfinite, run(path)))
