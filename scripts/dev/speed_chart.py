"""Draws the speed table of docs/performance.md, which comes on standard input, as an SVG.

python -m stoker.scripts.dev.speed_chart < docs/performance.md > docs/images/speed.svg
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from html import escape

SERVERS = {"Stoker": "#e8590c", "llama.cpp": "#868e96", "OpenVINO": "#4c8fd6"}
HEADER = ["Model", "Workload", *SERVERS]
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH = 120, 190, 135
TOP, BAR_HEIGHT, ROW_HEIGHT = 62, 16, 70

Rates = dict[str, float]  # by server


def read_table(page: str) -> dict[str, dict[str, Rates]]:
    """By model, then by workload."""
    table: dict[str, dict[str, Rates]] = defaultdict(dict)
    is_inside = False
    for line in page.splitlines():
        cells = [cell.strip(" *") for cell in line.strip("|").split("|")]
        if is_inside and not line.startswith("|"):
            break
        if is_inside and not line.startswith("|-"):
            rates = zip(SERVERS, cells[2:], strict=False)
            table[cells[0]][cells[1]] = {name: float(rate) for name, rate in rates if rate}
        is_inside |= cells[: len(HEADER)] == HEADER
    if not table:
        raise SystemExit(f"the input has no table with the columns {', '.join(HEADER)}")
    return table


def draw(table: dict[str, dict[str, Rates]]) -> Iterator[str]:
    workloads = list(next(iter(table.values())))
    width, height = LABEL_WIDTH + PANEL_WIDTH * len(workloads), TOP + ROW_HEIGHT * len(table)
    # The text's grey is legible on light and dark pages alike.
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#7a828a">'
    )
    yield _text(0, 14, "Tokens a second")
    for index, (server, colour) in enumerate(SERVERS.items()):
        x = LABEL_WIDTH + 100 * index
        yield _bar(x, 2, BAR_HEIGHT, colour) + _text(x + 22, 14, server)
    for column, workload in enumerate(workloads):
        x = LABEL_WIDTH + PANEL_WIDTH * column
        yield _text(x, TOP - 12, workload, weight=700)
        scale = BAR_WIDTH / max(max(rows[workload].values()) for rows in table.values())
        for row, rows in enumerate(table.values()):
            for index, (server, rate) in enumerate(rows[workload].items()):
                y, length = TOP + ROW_HEIGHT * row + BAR_HEIGHT * index, rate * scale
                yield _bar(x, y, length, SERVERS[server])
                yield _text(x + length + 5, y + 12, f"{rate:.{int(rate < 20)}f}")
    for row, model in enumerate(table):
        yield _text(0, TOP + ROW_HEIGHT * row + 12, model, weight=700)
    yield "</svg>"


def _bar(x: float, y: float, length: float, colour: str) -> str:
    size = f'width="{length:.1f}" height="{BAR_HEIGHT - 2}"'
    return f'<rect x="{x}" y="{y}" {size} rx="2" fill="{colour}"/>'


def _text(x: float, y: float, text: str, weight: int = 400) -> str:
    return f'<text x="{x:.1f}" y="{y}" font-weight="{weight}">{escape(text)}</text>'


if __name__ == "__main__":
    print(*draw(read_table(sys.stdin.read())), sep="\n")
