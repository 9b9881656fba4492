"""Turns the flags of `stoker serve` into settings, refusing those that do not go together."""

import argparse
from pathlib import Path

from ..ipc.errors import StartupError
from ..ipc.files import user_path
from ..ipc.settings import Device, EngineSettings
from ..launcher.nodes.topology import Topology
from ..launcher.settings import ServerSettings
from . import llama_flags
from .files import read_text
from .flags import DEFAULT_ENGINE, MAX_PROCESSES
from .http_flags import read_http_flags
from .recovery_flags import read_recovery_flags


def read_serve_flags(flags: argparse.Namespace) -> ServerSettings:
    model = llama_flags.read_model(flags)
    name = Path(model).name if model.lower().endswith(".gguf") and ":" not in model else model
    engine, topology = _read_engine(flags), _read_topology(flags)

    def read(flag: str, name: str | None) -> str | None:
        return None if name is None or topology.node_rank else read_text(flag, name)

    system_prompt = read("--system-prompt-file", flags.system_prompt_file)
    return ServerSettings(
        model=model,
        revision=flags.revision or None,
        served_model_name=flags.served_model_name or name,
        host=flags.host,
        port=flags.port,
        http=read_http_flags(flags),
        recovery=read_recovery_flags(flags),
        num_tokenizer=flags.num_tokenizer,
        gpus=flags.gpu,
        topology=topology,
        chat_template=read("--chat-template", flags.chat_template),
        system_prompt=system_prompt and system_prompt.strip(),
        tool_call_parser=flags.tool_call_parser,
        reasoning_parser=flags.reasoning_parser,
        sampling_defaults=llama_flags.read_sampling_defaults(flags),
        num_slots=flags.parallel or llama_flags.DEFAULT_NUM_SLOTS,
        lists_slots=flags.lists_slots is not False,
        slot_folder=None
        if topology.node_rank
        else llama_flags.make_slot_folder(flags.slot_save_path),
        engine=engine,
    )


def _read_engine(flags: argparse.Namespace) -> EngineSettings:
    if flags.num_tokens is not None and flags.memory_ratio is not None:
        raise StartupError("--num-tokens and --memory-ratio both size the KV pool; give only one")
    if flags.cache_dir == "":
        raise StartupError("--cache-dir is empty; name a folder")
    if flags.cache_disk_gb is not None and flags.cache_dir is None:
        raise StartupError("--cache-disk-gb limits the size of --cache-dir, which is not given")
    return EngineSettings(
        model_path="",
        device=_read_device(flags),
        backend=flags.backend,
        quantization=flags.quantization,
        kv_cache_dtype=llama_flags.read_kv_cache_dtype(flags),
        speculation=flags.speculation,
        threads=flags.threads,
        max_seq_len_override=llama_flags.read_context_length(flags),
        num_tokens=flags.num_tokens,
        memory_ratio=flags.memory_ratio,
        max_running_requests=flags.max_running_requests,
        max_prefill_length=flags.max_prefill_length,
        dummy_weight=flags.dummy_weight,
        cuda_graph_max_bs=flags.cuda_graph_max_bs,
        cache_dir=flags.cache_dir and str(user_path(flags.cache_dir).absolute()),
        cache_disk_gb=flags.cache_disk_gb or DEFAULT_ENGINE.cache_disk_gb,
    )


def _read_device(flags: argparse.Namespace) -> Device:
    if flags.gpu and "cpu" in (flags.device, flags.backend):
        raise StartupError("--gpu cannot be combined with --device cpu or --backend cpu")
    device: Device = "cuda" if flags.gpu else flags.device
    if flags.no_gpu_layers and "cuda" in (device, flags.backend):
        raise StartupError("-ngl 0 means the CPU, but --gpu, --device or --backend asks for a GPU")
    return "cpu" if flags.no_gpu_layers else device


def _read_topology(flags: argparse.Namespace) -> Topology:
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
    return topology
