"""A model's perplexity on a text, by llama-perplexity's method, so that the two can be compared.

    python -m stoker.scripts.dev.perplexity -m MODEL -f TEXT [-c 512] [--chunks N] [SERVE FLAGS]

The tokens are cut into chunks. Each is computed from an empty cache, and its second half is scored.
"""

import argparse
import math
import statistics
import sys

from msgspec.structs import replace

from ...cli.files import read_text
from ...cli.flags import add_serve_flags
from ...cli.settings import read_serve_flags
from ...cli.values import whole
from ...engine.backends.load import load_runner
from ...engine.step import Runner
from ...hub.find import find_model
from ...ipc.errors import StartupError
from ...ipc.sampling import Sampling
from ...ipc.sequences import Generate
from ...ipc.settings import Placement
from ...workers.tokenizer_files.files import TextFiles
from .gpu.compare import generate

DEFAULT_CHUNK_LENGTH = 512


def cut(tokens: list[int], length: int, opening: list[int]) -> list[list[int]]:
    """BOS, if the model has one, takes the place of each chunk's first token."""
    starts = range(0, len(tokens) - length + 1, length)
    return [opening + tokens[start + len(opening) : start + length] for start in starts]


def losses(runner: Runner, chunk: list[int]) -> list[float]:
    """Of each token that is predicted from the second half."""
    request = Generate(id=0, prompt=chunk, max_tokens=0, sampling=Sampling(prompt_logprobs=0))
    (reply,) = generate(runner, [request])
    return [-entry.logprob for entry in reply.logprobs[len(chunk) // 2 :]]  # begins at token 1


def measure(flags: argparse.Namespace) -> None:
    settings = read_serve_flags(flags)
    if settings.topology.local_count > 1 or settings.topology.nnodes > 1 or settings.gpu:
        raise StartupError("perplexity is measured in one process, on the first device")
    length = settings.engine.max_seq_len_override or DEFAULT_CHUNK_LENGTH
    path = find_model(settings.model, not settings.engine.dummy_weight, revision=settings.revision)
    engine = replace(
        settings.engine,
        model_path=str(path),
        max_seq_len_override=length + 1,
        num_tokens=2 * length,
    )
    encoder = TextFiles(engine).encoder()
    text = read_text("--file", flags.file).removesuffix("\n")  # as llama.cpp reads a file
    tokens = encoder.encode_parts([text], add_special=True, parse_special=False)
    chunks = cut(tokens, length, opening=encoder.encode("")[:1])[: flags.chunks]
    if not chunks or length < 8:
        raise StartupError(f"{flags.file} has {len(tokens)} tokens; -c must be from 8 to that")

    runner = load_runner(engine, Placement(), lambda *_: None)
    all_losses: list[float] = []
    for number, chunk in enumerate(chunks, 1):
        all_losses += losses(runner, chunk)
        perplexity = math.exp(statistics.fmean(all_losses))
        print(f"[{number}]{perplexity:.4f}", end=",", flush=True)
    error = perplexity * statistics.pstdev(all_losses) / math.sqrt(len(all_losses) - 1)
    print(f"\nFinal estimate: PPL = {perplexity:.4f} +/- {error:.5f} on {runner.info.backend}")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-f", "--file", required=True, help="the text")
    parser.add_argument("--chunks", type=whole(1), metavar="N", help="score only the first N")
    add_serve_flags(parser)
    try:
        measure(parser.parse_args(arguments))
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
