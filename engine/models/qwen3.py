"""The Qwen3 architecture: Llama with an RMS norm on each head's queries and keys."""

from .layers import X
from .llama import Llama


class Qwen3(Llama[X]):
    qk_norm = True
