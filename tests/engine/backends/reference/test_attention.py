import pytest
import torch
from torch.nn import functional

from stoker.engine.backends.reference import attention


@pytest.mark.parametrize("window", [None, 1, 9, 30])
@pytest.mark.parametrize("rows", [1, 23, 50])
def test_blocks_give_what_torchs_attention_gives(monkeypatch, rows, window):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 16)
    monkeypatch.setattr(attention, "MOST_KEYS", 7)
    generator = torch.Generator().manual_seed(0)
    q, cache = (torch.randn(s, generator=generator) * 3 for s in ((rows, 6, 8), (2, 80, 2, 8)))
    places = torch.randperm(80, generator=generator)[:50]
    distance = torch.arange(50 - rows, 50)[:, None] - torch.arange(50)
    seen = (distance >= 0) & (distance < (window or 50))
    expected = functional.scaled_dot_product_attention(
        q.transpose(0, 1), *cache[:, places].transpose(1, 2), seen, scale=0.3, enable_gqa=True
    )
    actual = attention.causal_attention(q, cache, places, 0.3, attention.Softmax(window))
    torch.testing.assert_close(actual, expected.transpose(0, 1))


def test_no_temporary_grows_with_the_context():
    def largest(length):
        q, cache, places = torch.ones(256, 2, 8), torch.ones(2, length, 1, 8), torch.arange(length)
        with torch.profiler.profile(profile_memory=True) as profile:
            attention.causal_attention(q, cache, places, 1.0, attention.Softmax())
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest(20_000) == largest(4096) == 2 * 4 * attention.MOST_SCORES
