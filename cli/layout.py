"""Which worker processes a server has."""

import os
from dataclasses import dataclass

from ..ipc.channels import DETOKENIZER
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Role
from ..workers.supervisor import Worker
from .settings import ServerSettings


@dataclass(frozen=True)
class Layout:
    schedulers: list[Worker]
    tokenizers: list[Worker]
    detokenizers: list[Worker]  # one, on node 0

    @property
    def workers(self) -> list[Worker]:
        """Those that take longest to start come first."""
        return [*self.schedulers, *self.tokenizers, *self.detokenizers]

    @property
    def leaders(self) -> list[Worker]:
        """Each replica's rank 0, which takes its requests."""
        return [worker for worker in self.schedulers if worker.role.placement.rank == 0]


def plan_workers(settings: ServerSettings) -> Layout:
    devices = {"CUDA_VISIBLE_DEVICES": _visible_devices(settings.gpus)} if settings.gpus else {}
    roles = settings.topology.roles(settings.topology.node_rank)
    schedulers = [Worker("stoker.workers.scheduler", role, devices) for role in roles]
    if settings.topology.node_rank:
        return Layout(schedulers, tokenizers=[], detokenizers=[])
    no_thread_pool = {"TOKENIZERS_PARALLELISM": "false"}  # the cores are the model's
    return Layout(
        schedulers,
        tokenizers=[
            Worker("stoker.workers.tokenizer", Role(name=f"tokenizer-{number}"), no_thread_pool)
            for number in range(settings.num_tokenizer)
        ],
        detokenizers=[Worker("stoker.workers.detokenizer", Role(name=DETOKENIZER))],
    )


def _visible_devices(gpus: list[int]) -> str:
    """`--gpu` counts among the cards that this process may use."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return ",".join(map(str, gpus))
    cards = [card.strip() for card in allowed.split(",") if card.strip()]
    if max(gpus) >= len(cards):
        raise StartupError(
            f"there is no --gpu {max(gpus)}: CUDA_VISIBLE_DEVICES={allowed} leaves {len(cards)}, "
            "counted from 0"
        )
    return ",".join(cards[gpu] for gpu in gpus)
