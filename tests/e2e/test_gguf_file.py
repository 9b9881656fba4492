from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import PIECES, convert
from tests.support.server import Server


def test_a_split_gguf_model_is_all_that_a_chat_needs(tmp_path):
    folder = write_checkpoint(tmp_path / "source", intermediate_size=64)
    path = convert(folder, tmp_path / "tiny.gguf", kind="Q4_0", tensors_per_file=12)
    with Server("-m", path, "--device", "cpu", "--num-tokens", 256, "--threads", 1) as server:
        hello, bias = [{"role": "user", "content": "Hello"}], {PIECES.index("▁cat"): 100}
        reply = server.wait_ready().chat(hello, max_tokens=2, logit_bias=bias)
    assert reply["model"] == "tiny-00001-of-00002.gguf"
    assert reply["choices"][0]["message"]["content"].split() == ["cat", "cat"]
