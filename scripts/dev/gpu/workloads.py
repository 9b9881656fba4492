"""The requests of the benchmarks. All sample, and none stops before its `max_tokens`."""

import random
from dataclasses import dataclass

from msgspec.structs import replace

from ....ipc.sampling import Sampling
from ....ipc.sequences import CacheOptions, Generate
from .scale import scaled
from .shapes import LLAMA_8B, QWEN3_06B, QWEN35_08B, Config

SAMPLING = Sampling(temperature=0.6)


@dataclass(frozen=True)
class Workload:
    config: Config
    num_requests: int
    prompt_lengths: tuple[int, int]  # uniform between the two
    output_lengths: tuple[int, int]
    shared_length: int = 0  # tokens before each prompt that all have in common
    targets: dict[str, int] | None = None  # output tokens a second over HTTP, by card

    def requests(self, run: int, sampling: Sampling = SAMPLING) -> list[Generate]:
        """Every run has the same lengths, and tokens of its own so that none is cached."""
        lengths, tokens = random.Random(0), random.Random(run)
        vocabulary = range(self.config["vocab_size"])
        shared = tokens.choices(vocabulary, k=self.shared_length)
        return [
            Generate(
                id=index,
                prompt=shared + tokens.choices(vocabulary, k=lengths.randint(*self.prompt_lengths)),
                max_tokens=lengths.randint(*self.output_lengths),
                sampling=replace(sampling, seed=index),
                cache=CacheOptions(boundaries=(len(shared),) if shared else ()),
            )
            for index in range(self.num_requests)
        ]


ONE_STREAM = scaled(
    Workload(LLAMA_8B, 1, (128, 128), (512, 512), targets={"H100": 175, "H200": 240}),
    Workload(LLAMA_8B, 1, (4, 4), (3, 3)),
)
BATCH = scaled(
    Workload(QWEN3_06B, 256, (100, 1024), (100, 1024), targets={"H100": 21000, "H200": 28000}),
    Workload(QWEN3_06B, 4, (2, 9), (2, 3)),
)
LONG_PROMPT = scaled(
    Workload(QWEN35_08B, 1, (16384, 16384), (1, 1)), Workload(QWEN35_08B, 1, (40, 40), (1, 1))
)
SHARED_PREFIX = scaled(
    Workload(QWEN3_06B, 64, (32, 64), (128, 128), shared_length=8192),
    Workload(QWEN3_06B, 3, (1, 3), (3, 3), shared_length=40),
)
