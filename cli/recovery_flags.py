"""The flags that say how a server outlives its workers, and how it stops."""

import argparse
from collections.abc import Callable

from ..launcher.settings import RecoverySettings
from .values import whole


def add_recovery_flags(add: Callable[..., object]) -> None:
    add(
        "--stall-timeout",
        type=whole(0),
        default=RecoverySettings.stall_timeout,
        metavar="SECONDS",
        help="replace a worker that has work and makes no progress for this long; 0 is never "
        "(default: %(default)s)",
    )
    add(
        "--max-restarts",
        type=whole(0),
        default=RecoverySettings.max_restarts,
        metavar="N",
        help="exit when workers need more restarts within --restart-window (default: %(default)s)",
    )
    add(
        "--restart-window",
        type=whole(1),
        default=RecoverySettings.restart_window,
        metavar="SECONDS",
        help="how long a restart counts towards --max-restarts (default: %(default)s)",
    )
    add(
        "--drain-timeout",
        type=whole(0),
        default=RecoverySettings.drain_timeout,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )


def read_recovery_flags(flags: argparse.Namespace) -> RecoverySettings:
    return RecoverySettings(
        stall_timeout=flags.stall_timeout,
        max_restarts=flags.max_restarts,
        restart_window=flags.restart_window,
        drain_timeout=flags.drain_timeout,
    )
