"""Keeps a process that must answer promptly from waiting long for its own busy threads."""

import sys

# Beside a thread at work, the main one waits this long after each of its system calls.
SWITCH_SECONDS = 0.0005


def shorten_gil_turns() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
