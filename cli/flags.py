"""The flags of `stoker serve`."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from ..ipc.errors import StartupError
from ..ipc.paths import typed_path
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
from . import llama_flags
from .files import read_api_keys, read_text
from .llama_advice import add_llama_advice
from .topology import Topology
from .values import address, gpu_list, or_automatic, positive, whole

MAX_PROCESSES = 256  # so that a slip of the finger cannot start thousands
DEFAULT_ENGINE = EngineSettings(folder="")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str
    served_model_name: str
    host: str
    port: int
    sse_ping_interval: int
    num_tokenizer: int
    gpus: list[int] | None
    topology: Topology
    chat_template: str | None  # Jinja source
    system_prompt: str | None
    tool_call_parser: ToolCallParser
    reasoning_parser: ReasoningParser
    sampling_defaults: dict[str, float]
    num_slots: int
    lists_slots: bool
    slot_folder: Path | None
    api_keys: list[str] = field(repr=False)
    engine: EngineSettings  # its folder is filled in once the model is found


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser.add_argument_group("model").add_argument)
    _add_network_flags(parser.add_argument_group("network").add_argument)
    _add_hardware_flags(parser.add_argument_group("hardware").add_argument)
    _add_topology_flags(parser.add_argument_group("several devices").add_argument)
    _add_capacity_flags(parser.add_argument_group("memory and batching").add_argument)
    _add_cache_flags(parser.add_argument_group("prompt caching").add_argument)
    summary = "Most other flags of llama-server work too; see docs/llama-cpp.md."
    llama_flags.add_llama_flags(parser.add_argument_group("llama.cpp", summary).add_argument)
    add_llama_advice(parser.add_argument)


def _add_model_flags(add: Callable[..., object]) -> None:
    add("-m", "--model", required=True, help="a folder, or a name on the Hugging Face hub")
    add("--served-model-name", metavar="NAME", help="the name in replies (default: --model)")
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


def _add_network_flags(add: Callable[..., object]) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=whole(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    repeatable = {"action": "append", "default": []}
    add("--api-key", **repeatable, metavar="KEY", help="a key that clients must send; repeatable")
    add("--api-key-file", **repeatable, metavar="FILE", help="a file with one key on each line")
    add(
        "--sse-ping-interval",
        type=whole(-1),
        default=30,
        metavar="SECONDS",
        help="ping a stream that has been silent this long; -1 and 0 are off (default: 30)",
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


def read_serve_flags(flags: argparse.Namespace) -> ServerSettings:
    llama_flags.check_model(flags.model)
    if flags.gpu and "cpu" in (flags.device, flags.backend):
        raise StartupError("--gpu cannot be combined with --device cpu or --backend cpu")
    if flags.num_tokens is not None and flags.memory_ratio is not None:
        raise StartupError("--num-tokens and --memory-ratio both size the KV pool; give only one")
    if flags.cache_dir == "":
        raise StartupError("--cache-dir is empty; name a folder")
    if flags.cache_disk_gb is not None and flags.cache_dir is None:
        raise StartupError("--cache-disk-gb limits the size of --cache-dir, which is not given")
    topology = Topology(
        tp_size=flags.tp_size,
        dp_size=flags.dp_size,
        nnodes=flags.nnodes,
        node_rank=flags.node_rank,
        address=flags.dist_init_addr,
        seconds_to_join=flags.dist_timeout,
    )
    if topology.local_count > MAX_PROCESSES:
        raise StartupError(
            f"--tp-size and --dp-size make {topology.local_count} ranks on this machine; "
            f"the most is {MAX_PROCESSES}"
        )
    if flags.gpu and len(flags.gpu) != topology.local_count:
        raise StartupError(
            f"--gpu names {len(flags.gpu)}, but --tp-size {flags.tp_size} and --dp-size "
            f"{flags.dp_size} take {topology.local_count} on this machine, a GPU for each rank"
        )
    engine = EngineSettings(
        folder="",
        device="cuda" if flags.gpu else flags.device,
        backend=flags.backend,
        quantization=flags.quantization,
        kv_cache_dtype=flags.kv_cache_dtype,
        speculation=flags.speculation,
        threads=flags.threads,
        max_seq_len_override=llama_flags.read_context_length(flags),
        num_tokens=flags.num_tokens,
        memory_ratio=flags.memory_ratio,
        max_running_requests=flags.max_running_requests,
        max_prefill_length=flags.max_prefill_length,
        dummy_weight=flags.dummy_weight,
        cuda_graph_max_bs=flags.cuda_graph_max_bs,
        cache_dir=flags.cache_dir and str(typed_path(flags.cache_dir).absolute()),
        cache_disk_gb=flags.cache_disk_gb or DEFAULT_ENGINE.cache_disk_gb,
    )

    def read(flag: str, name: str | None) -> str | None:
        return None if name is None or topology.node_rank else read_text(flag, name)

    system_prompt = read("--system-prompt-file", flags.system_prompt_file)
    return ServerSettings(
        model=flags.model,
        served_model_name=flags.served_model_name or flags.model,
        host=flags.host,
        port=flags.port,
        sse_ping_interval=flags.sse_ping_interval,
        num_tokenizer=flags.num_tokenizer,
        gpus=flags.gpu,
        topology=topology,
        chat_template=read("--chat-template", flags.chat_template),
        system_prompt=system_prompt and system_prompt.strip(),
        tool_call_parser=flags.tool_call_parser,
        reasoning_parser=flags.reasoning_parser,
        api_keys=[] if topology.node_rank else read_api_keys(flags.api_key, flags.api_key_file),
        sampling_defaults=llama_flags.read_sampling_defaults(flags),
        num_slots=flags.parallel or llama_flags.DEFAULT_NUM_SLOTS,
        lists_slots=flags.lists_slots is not False,
        slot_folder=None
        if topology.node_rank
        else llama_flags.make_slot_folder(flags.slot_save_path),
        engine=engine,
    )
