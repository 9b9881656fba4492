"""The sizes that follow from a model and the flags alone, so that they can be had with no card."""

from ...loading.memory import MemoryNeeds
from ...loading.rank_setup import RankSetup
from ...models.common.specs import ExpertsSpec
from ...step import MAX_SCORED_TOKENS

PAGE_SIZE = 16
PAGES_AT_ONCE = 16  # that move in or out of the pool; they pass through temporaries
HEAD_DIMS = (64, 128, 256)
VECTOR = 8  # values that FlashInfer's activation loads at once
DEFAULT_GRAPH_MAX_BS = 256
QUERY_TILE = 128  # FlashInfer's largest
BLOCKS_PER_SM = 2  # it splits long contexts only while a launch has fewer blocks than this
MAX_SHARED = 8  # prefixes that several sequences share, in a cascade's launch
MAX_LONG = 8  # long sequences in that launch
MAX_GROUPS = MAX_SHARED + MAX_LONG

MOST_SMS = 170  # an RTX 5090's
WRAPPER_BYTES = 8 * 2**20  # each of FlashInfer's wrappers takes this for its schedule
LIBRARY_BYTES = 400 * 10**6  # an allowance for kernels' code, cuBLAS and the graphs themselves
NCCL_BYTES = 500 * 10**6  # an allowance too


def shape_obstacle(setup: RankSetup) -> str | None:
    config, head_dim = setup.config, setup.kv_layout.token_shape[-1]
    if head_dim not in HEAD_DIMS:
        return f"FlashInfer takes head sizes {HEAD_DIMS}, and this model's is {head_dim}"
    if config.intermediate_size % VECTOR:
        return f"the MLP's width, {config.intermediate_size}, is not a multiple of {VECTOR}"
    return None


def graph_sizes(setup: RankSetup) -> list[int]:
    """A batch is padded to the next of these. Padding rows cost little: they attend to one key."""
    asked = setup.settings.cuda_graph_max_bs
    slots = setup.settings.max_running_requests
    limit = min(DEFAULT_GRAPH_MAX_BS if asked is None else asked, slots)
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, limit, 32)]
    return [*(size for size in sizes if size < limit), limit] if limit else []


def most_split_rows(num_sms: int, num_kv_heads: int) -> int:
    """A larger batch of decodes fills the card, and FlashInfer splits no context in it."""
    return BLOCKS_PER_SM * num_sms // num_kv_heads


def workspace_bytes(heads: int, kv_heads: int, head_dim: int, num_slots: int, num_sms: int) -> int:
    """Room for the partial results of the largest split, so that no plan can run out of it."""
    shared_tiles = num_slots * heads // kv_heads // QUERY_TILE + MAX_GROUPS
    tiles = max(most_split_rows(num_sms, kv_heads), shared_tiles) + 1
    return heads * tiles * QUERY_TILE * (head_dim + 1) * 4


def needs(setup: RankSetup) -> MemoryNeeds:
    is_fp8 = setup.settings.kv_cache_dtype == "fp8"
    return MemoryNeeds(
        page_size=PAGE_SIZE,
        token_bytes=setup.kv_layout.token_bytes(1 if is_fp8 else 2),
        value_bytes=2,
        bytes_per_weight=2,
        work_bytes=_sampling_bytes(setup) + _attention_bytes(setup) + _other_bytes(setup),
        work_bytes_per_token=_bytes_per_token(setup),
        savings={} if is_fp8 else {"kv_cache_dtype": "fp8"},
    )


def _sampling_bytes(setup: RankSetup) -> int:
    """All that has a column for each token of the vocabulary."""
    slots = setup.settings.max_running_requests
    penalties = 8 * (slots + 1)  # each slot's history and biases
    logits = 2 * (slots + MAX_SCORED_TOKENS) * (1 if setup.placement.tp_size == 1 else 4)
    draws_in_graphs = 4 * max(graph_sizes(setup), default=0)
    logprobs = 10 * max(slots, MAX_SCORED_TOKENS)  # picked rows, widened, and their log-softmax
    return (penalties + logits + draws_in_graphs + logprobs) * setup.config.vocab_size


def _attention_bytes(setup: RankSetup) -> int:
    slots, windows = setup.settings.max_running_requests, setup.kv_layout.windows
    heads = setup.num_heads, *setup.kv_layout.token_shape[2:]
    levels = len(windows) + (None in windows)  # layers without a window have the cascade too
    wrappers = (len(graph_sizes(setup)) + 1) * levels + len(windows)
    page_lists = 4 * slots * setup.max_context // PAGE_SIZE
    return workspace_bytes(*heads, slots, MOST_SMS) + wrappers * WRAPPER_BYTES + page_lists


def _other_bytes(setup: RankSetup) -> int:
    slots = setup.settings.max_running_requests
    moves = 3 * PAGES_AT_ONCE * PAGE_SIZE * setup.config.kv_layout.token_bytes(2)
    decodes = 2 * slots * _bytes_per_token(setup)  # in graphs, and beside a prompt
    return moves + decodes + LIBRARY_BYTES + NCCL_BYTES * (setup.placement.tp_size > 1)


def _bytes_per_token(setup: RankSetup) -> int:
    """The residual stream and a layer's input, with the widest layer's temporaries."""
    hidden, (*_, kv_heads, head_dim) = setup.config.hidden_size, setup.kv_layout.token_shape
    widths = [2 * (setup.num_heads + kv_heads) * head_dim]
    for mlp in setup.config.mlps:
        own = len(setup.shard.channels(mlp))
        if isinstance(mlp, ExpertsSpec):
            widths.append(mlp.top_k * (own + hidden) + 3 * mlp.count)
        else:
            widths.append(3 * own)
    return 2 * (max(widths) + 3 * hidden)
