"""Joins this process to the other ranks of its replica, through torch.distributed."""

import ipaddress
import os
from datetime import timedelta

import psutil
import torch.distributed as dist

from ...ipc.errors import StartupError
from ...ipc.settings import EngineSettings, Placement, Rendezvous
from ..hardware.device import choose_device

FOR_EVER = timedelta(days=36500)  # torch.distributed has no wait without a limit


def join(
    settings: EngineSettings, placement: Placement, rendezvous: Rendezvous, epoch: int
) -> dist.ProcessGroup:
    """Make the default group, for a step's collectives, and return a second one, for plans.

    Operations on a group must come in one order on every rank, which two threads cannot keep.
    """
    device = choose_device(settings, placement).type
    _choose_interface(rendezvous.own_address)
    store = dist.TCPStore(
        rendezvous.host,
        rendezvous.ports[placement.replica],
        is_master=placement.rank == 0,
        timeout=FOR_EVER,  # the caller limits the whole of joining
        wait_for_workers=False,
        master_listen_fd=None if placement.rank else rendezvous.listeners[placement.replica],
    )
    replica = dist.PrefixStore(f"epoch-{epoch}", store)  # an old rank may linger on another node
    if placement.rank == 0:
        replica.set("device", device)
    elif (first := replica.get("device").decode()) != device:
        raise StartupError(f"it would run on {device}, but rank 0 on {first}; give --device")
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=replica, rank=placement.rank, world_size=placement.tp_size
    )
    plans: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=FOR_EVER)
    return plans


def is_lost_rank(error: Exception) -> bool:
    """Whether `error` is what a collective raises when another rank has gone."""
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def _choose_interface(address: str) -> None:
    """Left alone, the libraries listen wherever the host's name points, even on one machine."""
    is_loopback = ipaddress.ip_address(address).is_loopback
    wanted = "127.0.0.1" if is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            if is_loopback:
                os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
            else:  # NCCL is better at finding the fastest network
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
