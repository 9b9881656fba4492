"""Starts the server. `python launch.py FLAGS` is `stoker serve FLAGS`."""

import sys

from stoker.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
