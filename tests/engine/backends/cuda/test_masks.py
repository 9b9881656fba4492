import pytest
import torch

from stoker.scripts.gpu.masks import NUM_STEPS, draws_changed_by_masks


@pytest.mark.slow  # loading is most of it
def test_masks_draw_what_biases_would_and_still_replay_graphs(gpu, blueprint, monkeypatch):
    from stoker.engine.backends.cuda import backend

    monkeypatch.setattr(backend, "_release_memory", lambda: None)
    monkeypatch.setattr(backend, "_free_at_peak", lambda *_: 2**30)
    runner = backend.load(blueprint(config={"num_hidden_layers": 1}), torch.float16)
    num_replays = gpu.replays
    assert draws_changed_by_masks(runner) == 0
    assert gpu.replays - num_replays == 2 * (NUM_STEPS - 1)
