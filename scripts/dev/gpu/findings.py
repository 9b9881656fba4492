"""What a section reports."""

import traceback
from collections.abc import Iterator
from statistics import median_low
from typing import Any

Finding = dict[str, Any]  # has a "name"; "ok" is False where a check failed


def within(name: str, error: float, limit: float) -> Finding:
    return {"name": name, "ok": error <= limit, "error": float(f"{error:.3g}"), "limit": limit}


def named(model: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    """One model's failure leaves the section's others to run."""
    try:
        for finding in findings:
            yield finding | {"name": f"{model}: {finding['name']}"}
    except Exception:
        yield {"name": model, "ok": False, "failure": traceback.format_exc()}


def rate(name: str, rates: list[float], targets: dict[str, int] | None = None) -> Finding:
    """A speed is reported and never fails: each target holds for one card."""
    runs = [round(value, 1) for value in rates]
    finding = {"name": name, "tokens_per_second": median_low(runs), "runs": runs}
    return finding | ({"targets": targets} if targets else {})
