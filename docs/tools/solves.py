"""Draw a solve that settles, one that cycles and one that drifts, for docs/concepts.md.

    python -m docs.tools.solves

Each picture is named after the regime that an audit finds for its solve.
"""

import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import Tensor

from silva_audit import Settings, audit_fixed_point
from silva_networks import ConvergenceWarning, SolverConfig, fixed_point

from .browser import take_picture

Transition = Callable[[Tensor], Tensor]

STEPS = 60
WIDTH, HEIGHT = 860, 320
BLUE, ORANGE = "#0072b2", "#d55e00"
START = torch.tensor([1.0, 0.0])
INPUT = torch.tensor([0.1, 0.1])


def turned(z: Tensor, degrees: float) -> Tensor:
    """Return a state of two numbers, rotated about the origin."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[cos, -sin], [sin, cos]]) @ z


TRANSITIONS: dict[str, Transition] = {
    "settles": lambda z: torch.tanh(0.85 * turned(z, 40) + INPUT),
    "cycles": lambda z: torch.tanh(1.5 * turned(z, 90) + INPUT),
    "drifts": lambda z: z + 0.2 * torch.tanh(turned(z, 20) + INPUT),
}


def figure(f: Transition, config: SolverConfig) -> go.Figure:
    """Return the path of a solve's state beside its residual."""
    path = torch.stack([START, *fixed_point(f, START, config).states])
    residuals = [float((f(z) - z).norm() / f(z).norm()) for z in path]
    first, second = path.T.tolist()
    line = {"mode": "lines+markers", "line": {"color": BLUE, "width": 1}, "marker_size": 5}

    plots = make_subplots(
        1, 2, subplot_titles=("The state", "The residual"), horizontal_spacing=0.14
    )
    plots.add_scatter(x=first, y=second, row=1, col=1, **line)
    plots.add_annotation(x=first[0], y=second[0], text="start", ax=40, ay=0, row=1, col=1)
    plots.add_scatter(y=residuals, row=1, col=2, **line)
    limit = Settings().max_residual
    plots.add_hline(
        limit, line={"color": ORANGE, "dash": "dash", "width": 2}, opacity=1, row=1, col=2
    )
    plots.add_annotation(
        x=6, y=math.log10(limit), text="limit", showarrow=False, yshift=10, row=1, col=2
    )
    plots.update_layout(
        template="simple_white",
        showlegend=False,
        width=WIDTH - 20,
        height=HEIGHT - 20,
        margin={"l": 60, "r": 10, "t": 30, "b": 50},
        xaxis_title="first entry of z",
        yaxis_title="second entry of z",
        xaxis2={"title": "step", "range": [0, STEPS]},
        yaxis2={"type": "log", "range": [-5, 0.5], "dtick": 1, "exponentformat": "power"},
    )
    return plots


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)  # The drift is on purpose.
    config = SolverConfig(max_iter=STEPS, indexing=tuple(range(1, STEPS + 1)))
    for regime, f in TRANSITIONS.items():
        found = audit_fixed_point(f, START, config).points[0].regime
        if found != [regime]:
            raise SystemExit(f"the solve for '{regime}' has the regime {found}")
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder) / "solve.html"
            figure(f, config).write_html(page, config={"staticPlot": True})
            take_picture(page, regime, WIDTH, HEIGHT)


if __name__ == "__main__":
    main()
