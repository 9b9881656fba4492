"""Reads the benchmark's flags and runs the parts that they ask for."""

import argparse
import asyncio
import re
import shlex

from ...workers.download import find_model
from ...workers.text.vocabulary import Vocabulary
from . import characters, long_prompt
from .harness import Setup

PARTS = {"long-prompt": long_prompt.run, "characters": characters.run}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m stoker.scripts.prompt_caching",
        description="Measure prompt caching on servers that this program starts.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--only", choices=PARTS, help="run one part")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name")
    add("--server-flags", default="", help="such as --server-flags='--backend cuda'")
    add("--question-tokens", type=int, default=16, help="of each request's own")
    long_prompt.add_flags(parser.add_argument_group("long-prompt").add_argument)
    characters.add_flags(parser.add_argument_group("characters").add_argument)
    flags = parser.parse_args()

    folder = find_model(flags.model, True, lambda _: None)
    texts = Vocabulary((folder / "tokenizer.json").read_text("utf-8-sig")).texts
    words = {token: text for token, text in texts.items() if re.fullmatch(r" [a-z]{3,}", text)}
    setup = Setup(["--model", str(folder), *shlex.split(flags.server_flags)], words)
    for name, run in PARTS.items():
        if flags.only in (None, name):
            asyncio.run(run(setup, flags))


if __name__ == "__main__":
    main()
