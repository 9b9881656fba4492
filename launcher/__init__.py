"""The parent process, which starts, supervises, restarts and stops a server's workers.

Start at `serve.py`, which spawns the workers, and go on to `launcher.py`, which runs the rest.
"""
