"""Which worker processes a server has."""

import os
from collections import defaultdict
from dataclasses import dataclass

from ..ipc.channels import DETOKENIZER
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Role
from .settings import ServerSettings
from .supervisor import Worker


@dataclass(frozen=True)
class RestartGroup:
    """Workers that restart together: a replica's ranks on this machine, or any other one alone."""

    name: str
    names: list[str]  # of its processes
    replica: int | None = None

    @property
    def inbox(self) -> str:
        """The name of the process that takes the group's work."""
        return self.names[0]

    @property
    def description(self) -> str:
        is_alone = self.names == [self.name]
        return f"the {self.name} process" if is_alone else f"{self.name} ({', '.join(self.names)})"

    def includes(self, role: Role) -> bool:
        """Whether the worker belongs to this group, here or as a rank on another machine."""
        is_rank = role.placement.tp_size > 1
        return role.placement.replica == self.replica if is_rank else role.name in self.names


@dataclass(frozen=True)
class WorkerPlan:
    """The workers that run on this machine."""

    schedulers: list[Worker]
    tokenizers: list[Worker]
    detokenizers: list[Worker]  # one, on node 0

    @property
    def workers(self) -> list[Worker]:
        """All of them, beginning with those that take longest to start."""
        return [*self.schedulers, *self.tokenizers, *self.detokenizers]

    @property
    def leaders(self) -> list[Worker]:
        """Each replica's rank 0, which takes its requests."""
        return [worker for worker in self.schedulers if worker.role.placement.rank == 0]

    @property
    def restart_groups(self) -> list[RestartGroup]:
        """The replicas come first, so a replica's number is its index."""
        ranks = defaultdict(list)
        for worker in self.schedulers:
            ranks[worker.role.placement.replica].append(worker.role.name)
        others = [worker.role.name for worker in [*self.tokenizers, *self.detokenizers]]
        return [
            RestartGroup("scheduler" if len(ranks) == 1 else f"replica-{replica}", names, replica)
            for replica, names in ranks.items()
        ] + [RestartGroup(name, [name]) for name in others]


def plan_workers(settings: ServerSettings) -> WorkerPlan:
    devices = {"CUDA_VISIBLE_DEVICES": _visible_devices(settings.gpu)} if settings.gpu else {}
    roles = settings.topology.roles(settings.topology.node_rank)
    schedulers = [Worker("stoker.workers.scheduler", role, devices) for role in roles]
    if settings.topology.node_rank:
        return WorkerPlan(schedulers, tokenizers=[], detokenizers=[])
    no_thread_pool = {"TOKENIZERS_PARALLELISM": "false"}  # leave the cores to the model
    return WorkerPlan(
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
