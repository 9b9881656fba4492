"""Loads a shape with random weights, as the server would."""

from collections.abc import Sequence
from typing import Any

import torch

from ...engine.backends.reference.backend import PAGE_SIZE, ReferenceModel
from ...engine.backends.reference.sampler import ReferenceSampler
from ...engine.backends.threaded import ThreadedRunner
from ...engine.blueprint import Blueprint
from ...engine.load import load_runner
from ...engine.sampling.state import Logits
from ...engine.step import Runner
from ...ipc.sampling import Logprobs
from ...ipc.settings import BackendName, EngineSettings, Placement
from .shapes import Config, model_folder

ALONE = Placement()


def load_on_gpu(
    config: Config, placement: Placement = ALONE, backend: BackendName = "cuda", **options: Any
) -> Runner:
    with model_folder(config) as folder:
        settings = EngineSettings(model_path=folder, backend=backend, dummy_weight=True, **options)
        return load_runner(settings, placement, lambda *_: None)


def load_oracle(config: Config, placement: Placement = ALONE, **options: Any) -> Runner:
    """The reference back end on the GPU, with the same weights, computing in float32."""
    with model_folder(config) as folder:
        settings = EngineSettings(model_path=folder, dummy_weight=True, **options)
        blueprint = Blueprint.read(settings, placement, "cuda", lambda *_: None)
    model = ReferenceModel(blueprint, torch.float32)
    info = blueprint.size_pool("oracle", PAGE_SIZE, 4, blueprint.free_memory())
    model.allocate_pool(info.num_pages)
    return ThreadedRunner(info, model, _QuickScores())


class _QuickScores(ReferenceSampler):
    """The reference sorts the whole vocabulary for each row, which would take minutes here."""

    def score(self, logits: Logits, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        logprobs = torch.from_numpy(logits).cuda().double().log_softmax(-1)
        scores = []
        for row, token, count in zip(logprobs, tokens, top, strict=True):
            values, likeliest = row.topk(count)
            scores.append(Logprobs(float(row[token]), likeliest.tolist(), values.tolist()))
        return scores
