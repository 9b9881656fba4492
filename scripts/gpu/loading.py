"""Loads a shape with random weights, as the server would."""

from typing import Any

import torch

from ...engine.backends.reference import backend as reference
from ...engine.blueprint import Blueprint
from ...engine.load import load_runner
from ...engine.step import Runner
from ...ipc.settings import EngineSettings, Placement
from .shapes import Config, model_folder


def load_cuda(config: Config, **options: Any) -> Runner:
    with model_folder(config) as folder:
        settings = EngineSettings(folder=folder, backend="cuda", dummy_weight=True, **options)
        return load_runner(settings, Placement(), lambda *_: None)


def load_oracle(config: Config, **options: Any) -> Runner:
    """The reference back end on the GPU, with the same weights, computing in float32."""
    with model_folder(config) as folder:
        settings = EngineSettings(folder=folder, dummy_weight=True, **options)
        blueprint = Blueprint.read(settings, Placement(), torch.device("cuda", 0), lambda *_: None)
        return reference.load(blueprint, torch.float32)
