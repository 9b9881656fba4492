"""What the ranks of one tensor-parallel group compute together, over the default process group."""

import torch
import torch.distributed as dist
from torch import Tensor


def all_reduce(x: Tensor) -> Tensor:
    """Sum a contiguous tensor in place."""
    if x.numel():
        dist.all_reduce(x)
    return x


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
    if not dist.is_initialized():
        return value
    values = torch.tensor([value])
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return int(values)
