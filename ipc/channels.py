"""One-way message queues between processes. Each process has one inbox, known by its name."""

import threading
from pathlib import Path
from typing import Generic, TypeVar

import zmq
from msgspec import Struct, msgpack

FRONTEND = "frontend"
DETOKENIZER = "detokenizer"

Message = TypeVar("Message")


def _open(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.setsockopt(zmq.LINGER, 0)
    socket.set_hwm(0)  # no limit, so that a sender never waits
    return socket


class Sender:
    """Writes to an inbox, from any thread. Messages queue until the inbox exists."""

    def __init__(self, directory: Path, name: str) -> None:
        self._socket = _open(zmq.PUSH)
        self._socket.connect(f"ipc://{directory / name}")
        self._lock = threading.Lock()

    def send(self, message: Struct) -> None:
        data = msgpack.encode(message)
        with self._lock:
            self._socket.send(data)


class Inbox(Generic[Message]):
    def __init__(self, directory: Path, name: str, decoder: msgpack.Decoder[Message]) -> None:
        self._socket = _open(zmq.PULL)
        self._socket.bind(f"ipc://{directory / name}")
        self._decode = decoder.decode

    def fileno(self) -> int:
        """Readable when messages arrive, but not again until `has_mail` has been false."""
        return self._socket.fileno()

    def has_mail(self) -> bool:
        return bool(self._socket.getsockopt(zmq.EVENTS))

    def receive(self) -> Message:
        return self._decode(self._socket.recv())

    def receive_all(self, block: bool) -> list[Message]:
        """Every waiting message. With `block`, at least one."""
        messages = [self.receive()] if block else []
        while self.has_mail():
            messages.append(self.receive())
        return messages
