"""The report as one HTML file that needs no network."""

import html
from collections.abc import Iterable
from typing import ClassVar

from markupsafe import Markup

from ..report.document import ReportData
from .chart import Chart
from .depth_plots import depth_charts
from .figures import figure, plotly_js
from .loop_view import LoopView
from .outline import READERS, Outline
from .plots import charts
from .sample_table import sample_table
from .templating import asset, environment, html_code


class InSweep:
    """A mark for the class of a report whose page lies beside a sweep's page, and links to it.

    The link is no part of the data, so a checkpoint's JSON is the same in a sweep as on its own.
    """

    sweep_page: ClassVar[str]


def page(report: ReportData) -> str:
    """Return the HTML report."""
    outline = Outline(report)
    plots = {digest: charts(digest) for digest in outline.plotted}
    # The curve of a loop whose depth leads the report stands beside its answers.
    curves: dict[LoopView, list[Chart]] = {loop: depth_charts(loop) for loop in outline.changing}
    curves |= plots.items()
    leading = {
        loop: curves[loop].pop(0) for loop in outline.looped if loop.depth and loop in curves
    }
    drawn = [*leading.values(), *(chart for each in plots.values() for chart in each)]
    return offline_page(
        "report.html.j2",
        drawn,
        outline=outline,
        plots=plots,
        leading=leading,
        table=sample_table,
        sweep_page=report.sweep_page if isinstance(report, InSweep) else "",
        **READERS,
    )


def offline_page(template: str, drawn: Iterable[Chart], **context: object) -> str:
    """Return a page from a template that extends `page.html.j2`, given the names in `context`.

    plotly.js is inside the page if any chart is `drawn`.
    """
    return (
        environment(html.escape, html_code)
        .get_template(template)
        .render(
            context,
            figure=figure,
            asset=lambda name: Markup(asset(name)),
            plotly=Markup(plotly_js()) if any(drawn) else "",
        )
    )
