import re

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file

from stoker.engine.backends.cpu.selection import TRIAL
from stoker.engine.loading.footprint import num_weights
from stoker.engine.loading.shard import shard_of
from stoker.engine.models.registry import FAMILIES, read_config
from stoker.ipc.errors import StartupError
from tests.support.checkpoints import write_checkpoint


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(9, 3), (15, 5), (14, 2), (16, 8), (12, 12), (7, 1)]
)
def test_shards_cover_the_model_once_and_keep_heads_with_their_kv_head(heads, kv_heads):
    config = replace(TRIAL, num_attention_heads=heads, num_key_value_heads=kv_heads, vocab_size=515)
    spec = config.attention(0)
    for size in range(1, heads + 1):
        shards = [shard_of(config, rank, size) for rank in range(size)]
        for parts, total in (
            ([shard.heads(spec) for shard in shards], heads),
            ([shard.mlp(544) for shard in shards], 544),
            ([shard.vocabulary(515) for shard in shards], 515),
        ):
            assert all(parts)
            assert [i for part in parts for i in part] == list(range(total))
        for own, own_kv in ((shard.heads(spec), shard.kv_heads(spec)) for shard in shards):
            local = [own_kv[index // (len(own) // len(own_kv))] for index in range(len(own))]
            assert local == [head // (heads // kv_heads) for head in own]


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(StartupError, match="--tp-size is 4, but this model splits 3 ways at most"):
        shard_of(TRIAL, 0, 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_count_of_weights_is_that_of_the_checkpoints_matrices(tmp_path, family):
    config = read_config(write_checkpoint(tmp_path, family, mlp_only_layers=[0]))
    tensors = load_file(tmp_path / "model.safetensors").items()
    expected = sum(
        each.numel()
        for name, each in tensors
        if each.dim() > 1 and not re.search("conv1d|ngram|_bias", name)
    )
    assert num_weights(config, shard_of(config, 0, 1)) == expected


def test_narrow_experts_limit_the_ranks(tmp_path):
    config = read_config(write_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=40))
    parts = [shard_of(config, rank, 2).channels(config.mlp(0)) for rank in (0, 1)]
    assert parts == [range(32), range(32, 40)]
    with pytest.raises(StartupError, match="splits 2 ways at most"):
        shard_of(config, 0, 3)
