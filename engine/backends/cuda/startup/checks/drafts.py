"""Checks that a draft's rows draw at once what steps of one row draw one after another."""

import numpy as np
import torch

from ......ipc.sampling import Sampling
from .....step import Admission, StepPlan
from ....common.batch import Batch
from ...kernels.chunks import END, entries_of
from ...kernels.sampling import Drafts
from ...sampler import DeviceSampler
from .noise import Noise

VOCAB_SIZE, LENGTH, PROMPT = 40, 5, [3, 1]
_OPTIONS = [
    Sampling(temperature=0, frequency_penalty=2, logit_bias={7: 9}),
    Sampling(seed=1, top_k=9, repetition_penalty=1.5, min_tokens=2, stop_token_ids=frozenset([7])),
    Sampling(seed=2),
]
_WRONG = {1: 3, 2: 0}  # by sequence, the draft token that is


@torch.inference_mode()
def drafts_error(dtype: torch.dtype, device: torch.device) -> float:
    """The share of sequences that differ, in the accepted draws or in the one after them."""
    count = len(_OPTIONS)
    logits = Noise(dtype)(count, LENGTH + 1, VOCAB_SIZE).to(device, dtype)
    logits[:, :, 7] += 3
    slots = torch.arange(count, dtype=torch.int32, device=device)

    def new_sampler() -> DeviceSampler:
        sampler = DeviceSampler(count, VOCAB_SIZE, device)
        sampler.admit([Admission(n, each, PROMPT, len(PROMPT)) for n, each in enumerate(_OPTIONS)])
        return sampler

    def draw_one(sampler: DeviceSampler, depths: torch.Tensor) -> list[int]:
        out = torch.empty_like(slots)
        sampler.draw(logits[slots, depths], slots, len(PROMPT) + depths, out)
        return out.tolist()

    sampler = new_sampler()
    expected = np.transpose([draw_one(sampler, slots * 0 + depth) for depth in range(LENGTH + 1)])
    drafts = dict(enumerate(expected[:, : LENGTH - 1].tolist()))
    for index, depth in _WRONG.items():
        drafts[index][depth] ^= 1
    starts = [len(PROMPT) - 1] * count
    batch = Batch.of(StepPlan(decode_slots=slots.tolist(), decode_positions=starts, drafts=drafts))
    columns = batch.row_slots, batch.positions, batch.tokens, entries_of(batch)
    row_slots, positions, fed, sequences = (torch.tensor(each, device=device) for each in columns)
    sampler, out = new_sampler(), torch.empty_like(fed)
    own = Drafts(fed, positions - starts[0], sequences)
    sampler.draw(logits[:, :LENGTH].flatten(0, 1), row_slots, positions + 1, out, own)

    kept = sequences[:, END.value] - LENGTH * slots
    drawn, last_tokens = out.view(count, -1).tolist(), sampler.last_tokens.tolist()
    following, num_wrong = draw_one(sampler, kept), 0
    for index, length in enumerate(kept.tolist()):
        right = expected[index, : _WRONG.get(index, LENGTH - 1) + 2].tolist()
        actual = [*drawn[index][:length], following[index]]
        num_wrong += actual != right or last_tokens[index] != right[-2]
    return num_wrong / count
