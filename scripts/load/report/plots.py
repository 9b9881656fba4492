"""Lays out plots of latency against throughput, in the units of the report's SVG."""

import math
from typing import NamedTuple

from .results import Level, Measure
from .tables import TITLES, figure

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 456, 22, 254  # the edges of the data's area
LABEL_WIDTH, LABEL_HEIGHT = 60, 13


class Tick(NamedTuple):
    position: float
    label: str


class Point(NamedTuple):
    x: float
    y: float
    label: str  # empty where it would cover another
    tooltip: str


class Plot(NamedTuple):
    title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    series: dict[str, list[Point]]


class Axis:
    """From zero to a round number."""

    def __init__(self, highest: float, start: int, end: int) -> None:
        highest = highest or 1.0
        power = 10.0 ** math.floor(math.log10(highest / 5))
        self._step = next(each * power for each in (1, 2, 5, 10, 20) if 5 * each * power >= highest)
        self._steps = math.ceil(highest / self._step)
        self._start, self._end = start, end

    def place(self, value: float) -> float:
        return round(self._start + (self._end - self._start) * value / self._step / self._steps, 1)

    def ticks(self) -> list[Tick]:
        values = (index * self._step for index in range(self._steps + 1))
        return [Tick(self.place(value), f"{value:,.10g}") for value in values]


def plot(levels: list[Level], measure: Measure) -> Plot | None:
    ordered = sorted(levels, key=lambda level: level.load.value)
    shown = [(level, spread) for level in ordered if (spread := level.milliseconds[measure])]
    if not shown:
        return None
    across = Axis(max(level.throughput.output_tokens for level, _ in shown), LEFT, RIGHT)
    up = Axis(max(spread.p99 for _, spread in shown), BOTTOM, TOP)
    series: dict[str, list[Point]] = {"p99": [], "p50": []}
    for level, spread in shown:
        rate = level.throughput.output_tokens
        for rank, value in (("p99", spread.p99), ("p50", spread.p50)):
            x, y = across.place(rate), up.place(value)
            has_room = rank == "p99" and not any(
                other.label and abs(other.x - x) < LABEL_WIDTH and abs(other.y - y) < LABEL_HEIGHT
                for other in series[rank]
            )
            tooltip = f"{level.load}: {rank} {figure(value)} ms at {figure(rate)} tokens/s"
            series[rank].append(Point(x, y, str(level.load) if has_room else "", tooltip))
    return Plot(TITLES[measure], across.ticks(), up.ticks(), series)
