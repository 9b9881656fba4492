"""Renders the one-file HTML report."""

from pathlib import Path

import jinja2

from ...client.terminal import escape_controls
from . import plots, tables
from .results import Results


def render_report(results: Results) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    drawn = [plot for measure in tables.TITLES if (plot := plots.plot(results.levels, measure))]
    return escape_controls(
        template.render(results=results, plots=drawn, frame=plots, tables=tables)
    )
