"""Whether draws keep to their masks, and whether masks change anything else."""

import random

import numpy as np
from msgspec.structs import replace

from ....engine.step import Admission, Chunk, Masks, PageUpdate, Runner, StepPlan, mask_bytes
from ....ipc.sampling import Sampling

NUM_STEPS = 3
OPTIONS = [
    Sampling(temperature=0, logprobs=0),
    Sampling(seed=1, top_k=40, top_p=0.9, logprobs=0),
    Sampling(seed=2, min_p=0.1, frequency_penalty=1.0, logprobs=0),
]


def draws_changed_by_masks(runner: Runner) -> int:
    """A mask has to draw what a bias for its few tokens does, with the same logprobs.

    The sequences are of rising length, which a graph reverses, and the first has no mask.
    """
    rng, vocab_size = random.Random(0), runner.info.vocab_size
    allowed = [[], *(rng.sample(range(vocab_size), 9) for _ in OPTIONS[1:])]
    flags = np.zeros((len(allowed), 8 * mask_bytes(vocab_size)), bool)
    for row, tokens in enumerate(allowed):
        flags[row, tokens] = True
    masks = Masks([1, 2], np.packbits(flags[1:], bitorder="little").tobytes())
    biased = [
        replace(sampling, logit_bias=dict.fromkeys(tokens, 60.0))
        for sampling, tokens in zip(OPTIONS, allowed, strict=True)
    ]
    pairs = zip(_draws(runner, OPTIONS, masks), _draws(runner, biased, None), strict=True)
    return sum(ours != expected for ours, expected in pairs)


def _draws(runner: Runner, options: list[Sampling], masks: Masks | None) -> list[object]:
    slots = list(range(len(options)))
    prompts = [[7] * (2 + slot) for slot in slots]
    plan = StepPlan(
        admissions=[Admission(i, options[i], prompts[i], len(prompts[i])) for i in slots],
        page_updates=[PageUpdate(slot, 0, [slot]) for slot in slots],
        chunks=[Chunk(slot, 0, prompts[slot], True) for slot in slots],
    )
    draws: list[object] = []
    for count in range(NUM_STEPS):
        plan.awaits_masks = masks is not None
        step = runner.launch(plan)
        if masks is not None:
            step.set_masks(masks)
        result = step.result()
        draws += [(token, result.logprobs[index]) for index, token in enumerate(result.tokens)]
        plan = StepPlan(decode_slots=slots, decode_positions=[len(p) + count for p in prompts])
    return draws
