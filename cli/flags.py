"""The flags of `stoker serve`."""

import argparse
from collections.abc import Callable
from typing import get_args

from ..ipc.settings import (
    BackendName,
    Device,
    EngineSettings,
    KvCacheDtype,
    Quantization,
    ReasoningParser,
    Speculation,
    ToolCallParser,
)
from ..launcher.nodes.topology import Topology
from . import llama_flags
from .http_flags import add_http_flags
from .llama_advice import add_llama_advice
from .recovery_flags import add_recovery_flags
from .values import address, gpu_list, or_automatic, positive, whole

MAX_PROCESSES = 256  # so that a slip of the finger cannot start thousands
DEFAULT_ENGINE = EngineSettings(model_path="")


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser.add_argument_group("model").add_argument)
    add_http_flags(parser.add_argument_group("network").add_argument)
    _add_hardware_flags(parser.add_argument_group("hardware").add_argument)
    _add_topology_flags(parser.add_argument_group("several devices").add_argument)
    _add_capacity_flags(parser.add_argument_group("memory and batching").add_argument)
    _add_cache_flags(parser.add_argument_group("prompt caching").add_argument)
    add_recovery_flags(parser.add_argument_group("recovery and stopping").add_argument)
    summary = "Most other flags of llama-server work too; see docs/llama-cpp.md."
    llama_flags.add_llama_flags(parser.add_argument_group("llama.cpp", summary).add_argument)
    add_llama_advice(parser.add_argument)


def _add_model_flags(add: Callable[..., object]) -> None:
    add(
        "-m", "--model", help="a folder, a GGUF file, or REPO or REPO:QUANT on the Hugging Face hub"
    )
    add("--revision", metavar="REV", help="a branch, tag or commit on the hub (default: main)")
    add(
        "--served-model-name",
        metavar="NAME",
        help="the name in replies (default: --model, without a file's folder)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja file to use in place of the model's")
    add(
        "--max-seq-len-override",
        type=whole(2),
        metavar="N",
        help="the context length in tokens, in place of the model's",
    )
    add("--dummy-weight", action="store_true", help="random weights; needs only config.json")
    add(
        "--quantization",
        choices=get_args(Quantization),
        default="none",
        help="quantise the weights as they load; for the cpu back end",
    )
    add(
        "--tool-call-parser",
        choices=get_args(ToolCallParser),
        default="auto",
        help="how the model writes tool calls (default: by its chat template)",
    )
    add(
        "--reasoning-parser",
        choices=get_args(ReasoningParser),
        default="auto",
        help="how the model marks its reasoning (default: by its chat template)",
    )


def _add_hardware_flags(add: Callable[..., object]) -> None:
    add("--device", choices=get_args(Device), default="auto", help="where the model runs")
    add("--backend", choices=get_args(BackendName), default="auto", help="whose kernels run it")
    add("--gpu", type=gpu_list, metavar="0,1", help="the GPUs to use; implies --device cuda")
    add(
        "-t",
        "--threads",
        type=or_automatic("-1", whole(1)),
        metavar="N",
        help="CPU threads (default: the usable cores)",
    )
    add(
        "--num-tokenizer",
        type=whole(1),
        default=1,
        metavar="N",
        help="tokenizer processes (default: %(default)s)",
    )
    add(
        "--cuda-graph-max-bs",
        type=whole(0),
        metavar="N",
        help="the largest batch to capture as a CUDA graph; 0 turns graphs off",
    )


def _add_topology_flags(add: Callable[..., object]) -> None:
    count = {"type": whole(1, MAX_PROCESSES), "default": 1, "metavar": "N"}
    add("--tp-size", **count, help="split the model over N ranks, a GPU each (default: 1)")
    add("--dp-size", **count, help="run N replicas behind the one port (default: 1)")
    add("--nnodes", **count, help="spread each replica's ranks over N machines (default: 1)")
    add(
        "--node-rank",
        type=whole(0),
        default=0,
        metavar="N",
        help="this machine's number; 0 serves HTTP (default: 0)",
    )
    add("--dist-init-addr", type=address, metavar="HOST:PORT", help="where node 0 meets the others")
    add(
        "--dist-timeout",
        type=whole(1),
        default=Topology.seconds_to_join,
        metavar="SECONDS",
        help="how long to wait for a node or a rank to join (default: %(default)s)",
    )


def _add_capacity_flags(add: Callable[..., object]) -> None:
    add(
        "--num-tokens",
        type=whole(2),
        metavar="N",
        help="the KV pool's size in tokens (default: by --memory-ratio)",
    )
    add(
        "--memory-ratio",
        type=positive(1),
        metavar="R",
        help="the KV pool's share of the memory that the model leaves free "
        "(default: 0.5 on a CPU, 0.9 on a GPU)",
    )
    add(
        "--kv-cache-dtype",
        choices=get_args(KvCacheDtype),
        default="auto",
        help="int8 on a CPU, or fp8 on a GPU, halves the memory of a token's KV",
    )
    add(
        "--speculation",
        choices=get_args(Speculation),
        default="auto",
        help="guess tokens from the request's own text; the output is the same "
        "(default: ngram on a CPU, none on a GPU)",
    )
    add(
        "--max-running-requests",
        type=whole(1, 65536),
        default=256,
        metavar="N",
        help="sequences that generate at once; more wait their turn (default: %(default)s)",
    )
    add(
        "--max-prefill-length",
        type=whole(1),
        metavar="N",
        help="the most prompt tokens in one step (default: chosen for the device)",
    )


def _add_cache_flags(add: Callable[..., object]) -> None:
    add(
        "--system-prompt-file",
        metavar="FILE",
        help="the system message of chats that bring none; computed at the start, never evicted",
    )
    add("--cache-dir", metavar="DIR", help="keep the cache in this folder too, across restarts")
    add(
        "--cache-disk-gb",
        type=positive(10**9),
        metavar="GB",
        help=f"the size limit of --cache-dir (default: {DEFAULT_ENGINE.cache_disk_gb:g})",
    )
    add("--enable-cache-report", action="store_true", help="cached tokens are always reported")
