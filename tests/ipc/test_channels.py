import tempfile
from pathlib import Path

from msgspec import msgpack

from stoker.ipc.channels import Inbox, Sender
from stoker.ipc.sequences import Abort


def test_messages_sent_before_the_inbox_exists_all_arrive_in_order():
    messages = [Abort([number]) for number in range(5000)]  # more than ZeroMQ holds by default
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        sender = Sender(Path(name), "inbox")
        for message in messages:
            sender.send(message)
        inbox = Inbox(Path(name), "inbox", msgpack.Decoder(Abort))
        received = []
        while len(received) < len(messages):
            received += inbox.receive_all(block=True)
        assert received == messages
        assert inbox.receive_all(block=False) == []
