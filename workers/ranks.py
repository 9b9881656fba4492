"""What a scheduler process does when it is one rank among several."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.distributed.join import is_lost_rank, join
from ..engine.distributed.plans import PlanChannel
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Failed, Joining, WorkerSettings
from .child import Child

# A rank that is dead or absent takes the others with it. Its launcher knows its name, so the others
# give that launcher this long to end them all, before they tell of what they saw.
SECONDS_TO_DEFER = 5.0


@contextmanager
def joined(child: Child, settings: WorkerSettings) -> Iterator[PlanChannel]:
    name, rendezvous = child.role.name, settings.rendezvous
    assert rendezvous is not None
    unreachable = Failed(
        child.role,
        f"{name} could not connect to the other ranks within --dist-timeout "
        f"({rendezvous.seconds} s); they need to reach each other on any TCP port",
    )
    limit = threading.Timer(
        rendezvous.seconds + SECONDS_TO_DEFER, child.frontend.send, [unreachable]
    )
    limit.start()
    child.frontend.send(Joining(name))
    try:
        plans = join(settings.engine, child.role.placement, rendezvous, child.role.epoch)
        limit.cancel()
        yield PlanChannel(plans)
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from None
    except Exception as error:
        if is_lost_rank(error):
            time.sleep(SECONDS_TO_DEFER)
        raise
