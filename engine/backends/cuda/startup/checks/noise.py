"""The checks' random inputs, and their measure of an error."""

import torch
from torch import Tensor


class Noise:
    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self._dtype, self._generator = dtype, torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1, mean: float = 0) -> Tensor:
        """float32, with values that the dtype holds exactly."""
        values = torch.randn(shape, generator=self._generator, device=self._generator.device)
        return (mean + values * scale).to(self._dtype).float()


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    errors: Tensor = (actual.to(expected.device) - expected).norm(dim=1) / expected.norm(dim=1)
    return errors
