"""How an engine divides a device's memory."""

from msgspec import Struct


class MemoryUse(Struct, frozen=True, kw_only=True):
    """What one rank's memory is spent on."""

    free_bytes: int  # before the weights were loaded
    weight_bytes: int
    work_bytes: int  # buffers, CUDA graphs and the temporaries of the largest step
    pool_bytes: int
    max_context: int  # in tokens, if the pool were large enough
    state_bytes: int = 0  # the recurrent states of all slots
    host_table_bytes: int = 0  # n-gram embeddings; on a CPU they count as weights

    def __str__(self) -> str:
        work = f" + {size(self.work_bytes)} working memory" if self.work_bytes else ""
        work += f" + {size(self.state_bytes)} states" if self.state_bytes else ""
        table = f", and {size(self.host_table_bytes)} of host memory for n-gram embeddings"
        return (
            f"{size(self.weight_bytes)} weights{work} + {size(self.pool_bytes)} KV pool, "
            f"of {size(self.free_bytes)} free{table if self.host_table_bytes else ''}"
        )


def size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"
