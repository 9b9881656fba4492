"""A server in real processes, and a plain HTTP client for it."""

import contextlib
import copy
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
STOKER = [str(Path(sys.executable).with_name("stoker")), "serve"]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def frames(response):
    """The data of each server-sent event, as it arrives."""
    for line in response:
        if line not in (b"\n", b":\n"):
            assert line.startswith(b"data: "), line
            yield "[DONE]" if line == b"data: [DONE]\n" else strict_json(line[6:])


def text_of(choice):
    return choice["text"] if "text" in choice else choice["delta"].get("content", "")


class Server:
    def __init__(self, *flags, command=STOKER, environment=None):
        self._headers = {}
        self._scratch = tempfile.TemporaryDirectory(dir="/tmp")
        self.temp = Path(self._scratch.name) / "temp"  # where the server puts its sockets
        self.temp.mkdir()
        self._log = Path(self._scratch.name) / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "--port", "0", *map(str, flags)],
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self.temp)} | (environment or {}),
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            print(self.log)  # shown when a test fails
            self._scratch.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        return int(self.wait_for_log(r"listening on http://\S+:(\d+)")[1])

    def wait_for_log(self, pattern):
        def find():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return wait_until(find)

    def wait_ready(self):
        self.wait_for_log("ready on")
        return self

    def workers(self):
        """Without any that is just dying, or just being started."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess, IndexError, ValueError, TypeError):
                found[json.loads(child.cmdline()[-1])["name"]] = child
        return found

    def replace(self, name):
        """SIGKILL a worker, and wait until the server has recovered."""
        count = self.log.count(" recovered ")
        self.workers()[name].kill()
        self.wait_for_log(rf"(?s)( recovered .*?){{{count + 1}}}")

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        """SIGKILL, and wait until the workers have followed."""
        workers = self.workers().values()
        self.process.kill()
        wait_until(lambda: all(map(is_gone, workers)))

    def sending(self, headers):
        """The same server, for a client that adds these headers to every request."""
        client = copy.copy(self)
        client._headers = headers
        return client

    @contextlib.contextmanager
    def connect(self, path, body=None, method=None, headers=None):
        """Sends a request. Leaving the block hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(connection):
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, data, self._headers | (headers or {}))
            yield connection

    def request(self, *arguments, **options):
        with self.connect(*arguments, **options) as connection:
            response = connection.getresponse()
            assert response.getheader("Content-Type") == "application/json"
            return response.status, strict_json(response.read())

    def post(self, path, body):
        status, reply = self.request(path, body)
        assert status == 200, reply
        return reply

    def complete(self, prompt, **fields):
        return self.post("/v1/completions", {"prompt": prompt} | fields)

    def chat(self, messages, **fields):
        return self.post("/v1/chat/completions", {"messages": messages} | fields)

    def stream(self, path, body):
        """The chunks of a stream that ends well."""
        with self.connect(path, body | {"stream": True}) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            assert response.getheader("Content-Type") == "text/event-stream"
            *chunks, done = frames(response)
        assert done == "[DONE]"
        return chunks
