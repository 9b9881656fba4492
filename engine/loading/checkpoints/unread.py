"""Refuses a checkpoint that holds more maths than its model has read from it."""

import re

from ....ipc.errors import StartupError
from .checkpoint import Checkpoint

# Older libraries saved these: what follows from the config, and a trainer's state.
_INERT = re.compile(r"\.rotary_emb\.|\._extra_state$")
_LAYER = re.compile(r".*\.layers\.\d+\.")


def refuse_unread(checkpoint: Checkpoint, read: set[str], model_type: str) -> None:
    """Whole parts that the model does not use may stay, such as a vision tower or a draft head."""
    parts = set(map(_part_of, read))
    for name, shape in sorted(checkpoint.shapes().items()):
        if name in read or _part_of(name) not in parts or _INERT.search(name):
            continue
        if not name.endswith(".bias") or checkpoint.tensor(name, *shape).any():
            raise StartupError(
                f"the weights hold {name}, for which the {model_type} model in config.json has no "
                "place; without it the model would not be the one that was saved"
            )


def _part_of(name: str) -> str:
    """The layer that a tensor is in, or else its module."""
    layer = _LAYER.match(name)
    return layer[0] if layer else name.rpartition(".")[0]
