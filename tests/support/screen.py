"""A command in a real terminal, with a keyboard."""

import contextlib
import os
import pty
import re
import subprocess

from tests.support.server import wait_until


class Screen:
    def __init__(self, *command):
        self.keyboard, tty = pty.openpty()
        os.set_blocking(self.keyboard, False)
        environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=environment | {"TERM": "xterm", "INPUTRC": os.devnull},
            preexec_fn=lambda: os.login_tty(tty),
        )
        os.close(tty)
        self._shown = b""
        self._seen = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.shown)  # when a test fails
        os.close(self.keyboard)

    @property
    def shown(self):
        with contextlib.suppress(OSError):  # there is no more for now, or for ever
            while data := os.read(self.keyboard, 65536):
                self._shown += data
        return self._shown.decode(errors="replace")

    def expect(self, pattern):
        """Waits for it to come after what was last expected."""
        match = wait_until(lambda: re.compile(pattern).search(self.shown, self._seen), 60)
        self._seen = match.end()
        return match

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def enter(self, line):
        self.expect("> ")
        self.press(f"{line}\r")
