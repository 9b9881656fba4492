"""What the ranks of one tensor-parallel group compute together, over the default process group."""

import torch
import torch.distributed as dist
from torch import Tensor


def all_reduce(x: Tensor) -> Tensor:
    """Sum a contiguous tensor in place."""
    if not x.numel():
        return x
    if x.is_cuda:
        dist.all_reduce(x)
        return x
    # Gloo's order of additions depends on a value's place in the batch. Ours must not.
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return x.copy_(sum(parts[1:], parts[0]))


def all_gather(logits: Tensor, vocab_size: int) -> Tensor:
    """Join each rank's [rows, `shard.vocabulary_part`] into [rows, vocab_size]."""
    size, rows = dist.get_world_size(), len(logits)
    width = -(-vocab_size // size)
    parts = logits.new_empty(size, rows, width)
    if rows:
        mine = torch.nn.functional.pad(logits, (0, width - logits.shape[1])).contiguous()
        dist.all_gather(list(parts), mine)
    return parts.transpose(0, 1).reshape(rows, size * width)[:, :vocab_size]


def smallest(value: int) -> int:
    """The least of the ranks' values."""
    values = torch.tensor([value])
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return int(values)
