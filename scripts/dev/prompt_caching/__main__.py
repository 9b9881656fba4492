"""Reads the benchmark's flags and runs the parts that they ask for."""

import argparse
import re
import shlex

from ....hub.find import find_model
from ....ipc.errors import StartupError
from ....ipc.settings import EngineSettings
from ....workers.text_files.files import TextFiles
from ....workers.tokens.vocabulary import Vocabulary
from ..serving import SMALL_MODEL, run_script
from . import characters, long_prompt
from .harness import Setup

PARTS = {"long-prompt": long_prompt.run, "characters": characters.run}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m stoker.scripts.dev.prompt_caching",
        description="Measure prompt caching on servers that this program starts.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--only", choices=PARTS, help="run one part")
    add("--model", default=SMALL_MODEL, help="a folder, a GGUF file or a hub name")
    add("--server-flags", default="", help="such as --server-flags='--backend cuda'")
    add("--question-tokens", type=int, default=16, help="of each request's own")
    long_prompt.add_flags(parser.add_argument_group("long-prompt").add_argument)
    characters.add_flags(parser.add_argument_group("characters").add_argument)
    flags = parser.parse_args()

    try:
        path = str(find_model(flags.model))
        texts = Vocabulary(TextFiles(EngineSettings(model_path=path)).tokenizer_json()).texts
    except StartupError as error:
        parser.error(str(error))
    words = {token: text for token, text in texts.items() if re.fullmatch(r" [a-z]{3,}", text)}
    run_script(_run_parts(Setup(["--model", path, *shlex.split(flags.server_flags)], words), flags))


async def _run_parts(setup: Setup, flags: argparse.Namespace) -> None:
    for name, run in PARTS.items():
        if flags.only in (None, name):
            await run(setup, flags)


if __name__ == "__main__":
    main()
