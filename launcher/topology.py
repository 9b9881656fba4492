"""How a server's ranks are spread over replicas and machines."""

from dataclasses import dataclass

from ..ipc.errors import StartupError
from ..ipc.lifecycle import Role
from ..ipc.settings import Placement


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Every node holds an equal part of every replica, so each rank 0 is on the frontend's node."""

    tp_size: int = 1
    dp_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: tuple[str, int] | None = None  # where node 0 waits for the others
    dist_timeout: int = 600

    def __post_init__(self) -> None:
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.tp_size % self.nnodes:
            raise StartupError(
                f"--tp-size {self.tp_size} must be a multiple of --nnodes {self.nnodes}; to run "
                "whole replicas on several machines, start a server on each behind a proxy"
            )
        if self.nnodes > 1 and self.dist_init_addr is None:
            raise StartupError(f"--nnodes {self.nnodes} needs --dist-init-addr, node 0's HOST:PORT")
        if self.nnodes == 1 and self.dist_init_addr is not None:
            raise StartupError("--dist-init-addr is for several machines; give --nnodes too")

    @property
    def local_count(self) -> int:
        """The number of ranks on each node."""
        return self.dp_size * self.tp_size // self.nnodes

    def roles(self, node: int) -> list[Role]:
        """The scheduler processes of one node."""
        share = self.tp_size // self.nnodes
        placements = [
            Placement(
                replica=index // share,
                rank=node * share + index % share,
                tp_size=self.tp_size,
                dp_size=self.dp_size,
                local_index=index,
                local_count=self.local_count,
            )
            for index in range(self.local_count)
        ]
        return [Role(name=self._name(each), placement=each) for each in placements]

    def describe(self, node: int) -> str:
        return f"node {node} ({', '.join(role.name for role in self.roles(node))})"

    def _name(self, placement: Placement) -> str:
        parts = [f"replica-{placement.replica}"] if self.dp_size > 1 else []
        parts += [f"rank-{placement.rank}"] if self.tp_size > 1 else []
        return "-".join(parts) or "scheduler"
