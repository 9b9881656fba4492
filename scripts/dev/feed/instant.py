"""A scheduler process whose model takes no time."""

from dataclasses import dataclass
from typing import NoReturn

from ....engine.cache.spec import CacheSpec, KvLayout
from ....engine.cache.tiers.disk.identity import KvIdentity
from ....engine.step import Masks, PendingStep, StepPlan, StepResult
from ....ipc.sequences import EngineInfo
from ....workers.child import Child, run_child
from ....workers.scheduler import schedule
from . import NUM_STREAMS, VOCAB_SIZE

TOKEN = 1000
LIKE_A_GPU = EngineInfo(
    backend="instant",
    vocab_size=VOCAB_SIZE,
    context_length=8192,
    num_pages=32768,
    page_size=16,
    num_slots=NUM_STREAMS,
    max_prefill_length=8192,
)


@dataclass(slots=True)
class InstantStep:
    """A step that draws the same token for all, whatever their masks."""

    num_samples: int
    seconds: float

    def set_masks(self, masks: Masks) -> None:
        pass

    def result(self) -> StepResult:
        return StepResult([TOKEN] * self.num_samples, seconds=self.seconds)


@dataclass(frozen=True)
class InstantRunner:
    info: EngineInfo
    seconds: float = 1e-6  # that each step claims to take; 0 would mean "not timed"

    def launch(self, plan: StepPlan) -> PendingStep:
        num_samples = len(plan.decode_slots) + sum(chunk.samples for chunk in plan.chunks)
        return InstantStep(num_samples, self.seconds)


def main(child: Child) -> NoReturn:
    no_kv = KvIdentity(
        KvLayout((CacheSpec(1, 1),)), dtype="BF16", vocab_size=VOCAB_SIZE, identify=dict
    )
    schedule(child, InstantRunner(LIKE_A_GPU), child.wait_for_settings().engine, no_kv)


if __name__ == "__main__":
    run_child(main)
