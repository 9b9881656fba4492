"""The flags of `stoker serve`."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from ..ipc.errors import StartupError
from ..ipc.settings import BackendName, Device, EngineSettings
from .topology import Topology

MAX_PROCESSES = 256  # so that a slip of the finger cannot start thousands


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str
    served_model_name: str
    host: str
    port: int
    num_tokenizer: int
    gpus: list[int] | None
    topology: Topology
    chat_template: str | None  # Jinja source
    engine: EngineSettings  # its folder is filled in once the model is found


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser.add_argument_group("model").add_argument)
    _add_network_flags(parser.add_argument_group("network").add_argument)
    _add_hardware_flags(parser.add_argument_group("hardware").add_argument)
    _add_topology_flags(parser.add_argument_group("several devices").add_argument)
    _add_capacity_flags(parser.add_argument_group("memory and batching").add_argument)


def _add_model_flags(add: Callable[..., object]) -> None:
    add("-m", "--model", required=True, help="a folder, or a name on the Hugging Face hub")
    add("--served-model-name", metavar="NAME", help="the name in replies (default: --model)")
    add("--chat-template", metavar="FILE", help="a Jinja file to use in place of the model's")
    add(
        "--max-seq-len-override",
        type=_whole(2),
        metavar="N",
        help="the context length in tokens, in place of the model's",
    )
    add("--dummy-weight", action="store_true", help="random weights; needs only config.json")


def _add_network_flags(add: Callable[..., object]) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_whole(0, 65535), default=8000, help="0 picks a free one (default: 8000)")


def _add_hardware_flags(add: Callable[..., object]) -> None:
    add("--device", choices=get_args(Device), default="auto", help="where the model runs")
    add("--backend", choices=get_args(BackendName), default="auto", help="whose kernels run it")
    add("--gpu", type=_gpu_list, metavar="0,1", help="the GPUs to use; implies --device cuda")
    add("--threads", type=_whole(1), metavar="N", help="CPU threads (default: the usable cores)")
    add(
        "--num-tokenizer",
        type=_whole(1),
        default=1,
        metavar="N",
        help="tokenizer processes (default: %(default)s)",
    )
    add(
        "--cuda-graph-max-bs",
        type=_whole(0),
        metavar="N",
        help="the largest batch to capture as a CUDA graph; 0 turns graphs off",
    )


def _add_topology_flags(add: Callable[..., object]) -> None:
    count = {"type": _whole(1, MAX_PROCESSES), "default": 1, "metavar": "N"}
    add("--tp-size", **count, help="split the model over N ranks, a GPU each (default: 1)")
    add("--dp-size", **count, help="run N replicas behind the one port (default: 1)")
    add("--nnodes", **count, help="spread each replica's ranks over N machines (default: 1)")
    add(
        "--node-rank",
        type=_whole(0),
        default=0,
        metavar="N",
        help="this machine's number; 0 serves HTTP (default: 0)",
    )
    add(
        "--dist-init-addr", type=_address, metavar="HOST:PORT", help="where node 0 meets the others"
    )
    add(
        "--dist-timeout",
        type=_whole(1),
        default=Topology.seconds_to_join,
        metavar="SECONDS",
        help="how long to wait for a node or a rank to join (default: %(default)s)",
    )


def _add_capacity_flags(add: Callable[..., object]) -> None:
    add(
        "--num-tokens",
        type=_whole(2),
        metavar="N",
        help="the KV pool's size in tokens (default: by --memory-ratio)",
    )
    add(
        "--memory-ratio",
        type=_share,
        metavar="R",
        help="the KV pool's share of the memory that the model leaves free "
        "(default: 0.5 on a CPU, 0.9 on a GPU)",
    )
    add(
        "--max-running-requests",
        type=_whole(1),
        default=256,
        metavar="N",
        help="sequences that generate at once; more wait their turn (default: %(default)s)",
    )
    add(
        "--max-prefill-length",
        type=_whole(1),
        metavar="N",
        help="the most prompt tokens in one step (default: chosen for the device)",
    )


def read_serve_flags(flags: argparse.Namespace) -> ServerSettings:
    if flags.gpu and "cpu" in (flags.device, flags.backend):
        raise StartupError("--gpu cannot be combined with --device cpu or --backend cpu")
    if flags.num_tokens is not None and flags.memory_ratio is not None:
        raise StartupError("--num-tokens and --memory-ratio both size the KV pool; give only one")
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
        threads=flags.threads,
        max_seq_len_override=flags.max_seq_len_override,
        num_tokens=flags.num_tokens,
        memory_ratio=flags.memory_ratio,
        max_running_requests=flags.max_running_requests,
        max_prefill_length=flags.max_prefill_length,
        dummy_weight=flags.dummy_weight,
        cuda_graph_max_bs=flags.cuda_graph_max_bs,
    )
    return ServerSettings(
        model=flags.model,
        served_model_name=flags.served_model_name or flags.model,
        host=flags.host,
        port=flags.port,
        num_tokenizer=flags.num_tokenizer,
        gpus=flags.gpu,
        topology=topology,
        chat_template=None if flags.chat_template is None else _read_template(flags.chat_template),
        engine=engine,
    )


def _read_template(name: str) -> str:
    try:
        source = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read --chat-template {name}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"--chat-template {name} is not UTF-8 text") from None
    if not source.strip():
        raise StartupError(f"--chat-template {name} is empty")
    return source


def _whole(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {lowest} to {highest}"
            )
        return int(text)

    return parse


def _share(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host.strip("[]") or "/" in host:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), _whole(1, 65535)(port)


def _gpu_list(text: str) -> list[int]:
    gpus = [_whole(0)(item.strip()) for item in text.split(",")]
    if len(set(gpus)) < len(gpus):
        raise argparse.ArgumentTypeError(f"{text!r} names a GPU twice")
    return gpus
