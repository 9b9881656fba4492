"""Starts a server, in the order that gets it to its first token soonest."""

import errno
import os
import signal
import socket

from ..ipc.errors import StartupError
from ..workers.supervisor import Supervisor
from .flags import ServerSettings
from .layout import Layout


def serve(settings: ServerSettings, layout: Layout) -> None:
    """Returns after Ctrl-C or SIGTERM; raises `StartupError` if the server has to give up."""
    with _listen(settings.host, settings.port) as port, Supervisor(layout.workers) as supervisor:
        try:
            # Imported only now, while the scheduler is busy with its own imports.
            import uvloop

            from .server import Server

            uvloop.run(Server(settings, layout, supervisor).run(port))
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)  # a second one must not cut the tidying short


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        # IPv4 first: a client that is told `localhost` may try nothing else.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot listen on --host {host}: {error}") from None
    except OSError as error:
        hint = "; choose another with --port" if error.errno == errno.EADDRINUSE else ""
        reason = os.strerror(error.errno) if error.errno else error
        raise StartupError(f"cannot listen on {host} port {port}: {reason}{hint}") from None
