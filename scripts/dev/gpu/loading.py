"""Loads a shape with random weights, as the server would."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ....engine.backends.load import load_runner
from ....engine.backends.reference.backend import load as load_reference
from ....engine.backends.reference.sampler import ReferenceSampler
from ....engine.loading.rank_setup import RankSetup
from ....engine.sampling.state import Logits
from ....engine.step import Runner
from ....ipc.sampling import Logprobs
from ....ipc.settings import BackendName, EngineSettings, Placement
from .scale import DEVICE, SETTINGS
from .shapes import Config, model_folder

ALONE = Placement()


@contextmanager
def settings_for(config: Config, **options: Any) -> Iterator[EngineSettings]:
    with model_folder(config) as folder:
        yield EngineSettings(model_path=folder, dummy_weight=True, **SETTINGS | options)


def load_on_gpu(
    config: Config, placement: Placement = ALONE, backend: BackendName = "cuda", **options: Any
) -> Runner:
    with settings_for(config, backend=backend, **options) as settings:
        return load_runner(settings, placement, lambda *_: None)


def load_oracle(config: Config, placement: Placement = ALONE, **options: Any) -> Runner:
    """The reference back end on the GPU, with the same weights, computing in float32."""
    with settings_for(config, **options) as settings:
        setup = RankSetup.read(settings, placement, "cuda", lambda *_: None)
        return load_reference(setup, torch.float32, _QuickScores())


class _QuickScores(ReferenceSampler):
    """The reference sorts the whole vocabulary for each row, which would take minutes here."""

    def score(self, logits: Logits, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        logprobs = torch.from_numpy(logits).to(DEVICE).double().log_softmax(-1)
        scores = []
        for row, token, count in zip(logprobs, tokens, top, strict=True):
            values, likeliest = row.topk(count)
            scores.append(Logprobs(float(row[token]), likeliest.tolist(), values.tolist()))
        return scores
