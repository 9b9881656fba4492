"""One long system prompt: computed once, shared by many clients, and read back after a restart."""

import asyncio
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import psutil

from ..serving import Server, serve
from .harness import Setup, show
from .timed_chat import Reply, chat

SLACK_TOKENS = 128  # for each client's template tokens and partly filled pages


def add_flags(add: Callable[..., object]) -> None:
    add("--prompt-tokens", type=int, default=40_000, help="of the system prompt")
    add("--clients", type=int, default=24, help="that ask at once")
    add("--reply-tokens", type=int, default=128, help="for each client")
    add("--scratch", default="/var/tmp", help="where the cache folder is made; a real disk")


async def run(setup: Setup, flags: Namespace) -> None:
    own_tokens = flags.question_tokens + flags.reply_tokens + SLACK_TOKENS
    num_tokens = flags.prompt_tokens + flags.clients * own_tokens
    questions = [setup.fresh_text(flags.question_tokens) for _ in range(flags.clients)]
    with tempfile.TemporaryDirectory(dir=flags.scratch) as scratch:
        file, cache = Path(scratch, "system.txt"), Path(scratch, "cache")
        file.write_text(setup.fresh_text(flags.prompt_tokens))
        sizes = ["--num-tokens", num_tokens, "--max-seq-len-override", num_tokens]
        files = ["--system-prompt-file", file, "--cache-dir", cache]
        server_flags = [*setup.server_flags, *files, *sizes]

        print(f"{flags.clients} clients at once on one system prompt", flush=True)
        async with serve(*server_flags) as server:
            _, cold = _loading_times(server)
            show("cold: computing and storing it", f"{cold:.2f} s")
            replies = await asyncio.gather(
                *(chat(server, each, flags.reply_tokens, user=each) for each in questions)
            )
            _show_sharing(server, replies, cold)
            # It stores nothing, so after each restart the question itself is computed again.
            question = setup.fresh_text(flags.question_tokens)
            before = await chat(server, question, max_tokens=4, cache_prefix_tokens=0)

        for page_cache in ("warm", "dropped") if hasattr(os, "posix_fadvise") else ("warm",):
            print(f"After a restart, with the page cache {page_cache}")
            if page_cache == "dropped":
                _drop_from_page_cache(cache)
            async with serve(*server_flags) as server:
                reply = await chat(server, question, max_tokens=4, cache_prefix_tokens=0)
                _show_restart(server, reply, cold)
                show("logprobs as before the restart", str(reply.logprobs == before.logprobs))


def _loading_times(server: Server) -> tuple[float, float]:
    """The seconds before the system prompt's phase of loading, and within it."""
    start, _ = server.logged("computing the system prompt")
    end, _ = server.logged("ready on")
    return start, end - start


def _show_sharing(server: Server, replies: list[Reply], cold: float) -> None:
    pinned = int(server.logged(r"system prompt \((\d+) tokens")[1][1])
    pool = int(server.logged(r"KV pool +(\d+) tokens")[1][1])
    total = sum(reply.num_prompt_tokens for reply in replies)
    computed = total - sum(reply.num_cached_tokens for reply in replies)
    least_cached = min(reply.num_cached_tokens for reply in replies)
    show("system prompt", f"{pinned} tokens; each client found at least {least_cached} cached")
    show("computed for the clients", f"{computed} of their {total} prompt tokens")

    all_started = max(reply.token_times[0] for reply in replies)
    first_ended = min(reply.token_times[-1] for reply in replies)
    together = sum(reply.token_times[0] <= first_ended for reply in replies)
    show("KV pool", f"{pool} tokens, or {pool / pinned:.2f} copies, for {together} running at once")

    seconds = sorted(reply.first_token_seconds for reply in replies)
    show("first tokens", " ".join(f"{each:.2f}" for each in seconds) + " s")
    show("cold over the slowest first token", f"{cold / seconds[-1]:.1f} times")
    if all_started < first_ended:
        count = sum(all_started < at <= first_ended for each in replies for at in each.token_times)
        rate = count / (first_ended - all_started)
        show("decode while all are running", f"{rate:.1f} tokens/s, {rate / len(replies):.1f} each")
    else:
        show("decode while all are running", "they never all were; raise --reply-tokens")


def _show_restart(server: Server, reply: Reply, cold: float) -> None:
    start_up, reading = _loading_times(server)
    both = reading + reply.first_token_seconds
    show("start-up, before the prompt is read", f"{start_up:.2f} s")
    show("reading it back", f"{reading:.2f} s")
    if psutil.LINUX:
        workers = psutil.Process().children(recursive=True)
        num_bytes = sum(worker.io_counters().read_bytes for worker in workers)
        show("read from storage, not from the page cache", f"{num_bytes / 1e6:.0f} MB")
    cached = f"{reply.num_cached_tokens} of {reply.num_prompt_tokens} tokens cached"
    show("first token", f"{reply.first_token_seconds:.2f} s, with {cached}")
    show("cold over reading and first token", f"{cold / both:.1f} times")
    show(
        "the same, counting start-up on both sides",
        f"{(cold + start_up) / (both + start_up):.1f} times",
    )


def _drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages are dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
