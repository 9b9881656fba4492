"""Small folders that vary the way real ones do, in their config and in what they store."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"num_hidden_layers": 2, "full_attention_interval": 2}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Folder:
    """A family's `config` and `weights`, to be changed and then saved."""

    def __init__(self, path, family="llama", **fields):
        self.path = write_checkpoint(path, family, **SIZES | fields)
        self.config = json.loads((path / "config.json").read_text())
        stored = load_file(path / "model.safetensors")
        self.weights = {name: weight.clone() for name, weight in stored.items()}

    def without(self, *names):
        for name in names:
            self.config.pop(name, None)
        return self

    def stating(self, **fields):
        self.config |= fields
        return self

    def storing(self, name, *shape):
        generator = torch.Generator().manual_seed(len(name))
        self.weights[name] = (0.3 * torch.randn(shape, generator=generator)).bfloat16()
        return self

    def save(self):
        (self.path / "config.json").write_text(json.dumps(self.config))
        (self.path / "model.safetensors").unlink()  # a model may still have it mapped
        save_file(self.weights, self.path / "model.safetensors", metadata={"format": "pt"})
        return self.path
