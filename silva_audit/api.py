"""The two ways to audit from Python."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from silva_networks.datasets import load_tabular_dataset
from silva_networks.packing import Packing
from silva_networks.solvers import SolverConfig, solve

from .answers import MetricChoice
from .capture.recorder import packed
from .engine.audit import Origin, run_audit
from .engine.plan import Plan, make_plan
from .errors import AuditError
from .load.synthetic import synthesise
from .plugins import Plugin, as_plugins
from .render.report import Report
from .report.document import Data, Source
from .runtime.call import Call
from .runtime.isolation import TURN
from .runtime.progress import progress_bar
from .runtime.subject import Subject
from .settings import Settings


def audit(
    model: Callable[..., Any],
    inputs: Any = None,
    settings: Settings | None = None,
    *,
    labels: Any = None,
    metric: MetricChoice = None,
    name: str | None = None,
    bundled: str | None = None,
    baseline: Report | str | Path | None = None,
    plugins: Sequence[Plugin] = (),
    **changes: Any,
) -> Report:
    """Return a report on every equilibrium that `model` solves on `inputs`.

    The numbers are taken in eval mode, at the state that the model's own solver returned. The
    safety checks, the residual and the gradient are also taken in train mode. TF32, autocast,
    `torch.compile`, fused attention and reentrant checkpointing are off meanwhile. To audit half
    precision without autocast, convert the model.

    The model's parameters, buffers, gradients, modes and hooks are put back afterwards, also after
    an error, and so are the random generators. Audits in several threads take turns. Do not train
    the model in one thread while another audits it.

    Args:
        model: A module, or a function that runs one or more solves.
        inputs: One batch, as a tensor, an array, a DataFrame, a tuple of arguments, a dict of
            keywords or a graph object. Or many, as a DataLoader, a list or a generator. The model
            gets copies, on its device and in its dtype. A tensor of over 2,048 rows is split into
            batches only where that changes no solve. Without inputs, random ones are made up.
        settings: Replaces the settings of the nearest `pyproject.toml`.
        labels: The right answers of all samples in order, or the key that holds them in each
            batch. By default they are the data's own label key or last item.
        metric: "accuracy", "cross-entropy", "mse", "psnr", a function `metric(output, labels)` or
            a `Metric`. By default the kind of labels chooses it.
        name: The model's name in the report.
        bundled: The set of `load_tabular_dataset` that the inputs came from, so that the report
            gives its source and licence. Describe other data with the setting `dataset`.
        baseline: An earlier report, or the path of its JSON, for the rule `regression`.
        plugins: Further rules, measurements, adapters and formats, for this audit alone.
        **changes: Any settings to change, such as `max_residual=1e-4` or `strict=True`.

    Raises:
        AuditError: If the arguments are unusable, the model raises or the timeout passes. An
            exception from a solve that was diverging gives a failed audit instead.
    """
    if not callable(model):
        raise AuditError(f"the model must be a module or a function, not {type(model).__name__}")
    plan = make_plan(_settings(settings, changes), as_plugins(plugins, "plugins"), metric)
    data = Data(name="given inputs") if bundled is None else _bundled(bundled)
    if inputs is None:
        if not isinstance(model, nn.Module):
            raise AuditError("inputs cannot be synthesised for a function; pass some")
        with TURN:
            inputs = synthesise(model, seed=plan.settings.seed)
        data = Data(name="synthetic", synthetic=True)
    origin = Origin(Source(name=name or _name_of(model)), data)
    return _run(model, None, inputs, plan, origin, baseline, labels)


def audit_fixed_point(
    f: Callable[[Any], Any],
    z0: Any,
    config: SolverConfig | None = None,
    batch_dims: int | None = None,
    settings: Settings | None = None,
    *,
    name: str | None = None,
    baseline: Report | str | Path | None = None,
    plugins: Sequence[Plugin] = (),
    **changes: Any,
) -> Report:
    """Return a report on the solve of z = f(z) from z0 with `config`.

    The arguments that are not listed here are those of `audit`.

    Args:
        f: The undamped transition, from a state to a state.
        z0: The first state: a tensor, real or complex, or a tuple or list of them.
        config: The solver and its settings, `SolverConfig()` by default.
        batch_dims: How many leading axes index samples: by default one, or none for a vector.
    """
    if not callable(f):
        raise AuditError(f"f must be a function or a module, not {type(f).__name__}")
    _require("config", config, SolverConfig)
    settings = _settings(settings, changes)
    # f has its data bound in, so that can be neither moved nor split.
    settings = settings.model_copy(update={"device": None, "batch_size": None})
    plan = make_plan(settings, as_plugins(plugins, "plugins"))
    try:
        packing = Packing(z0)
        if batch_dims is None:
            batch_dims = 1 if all(len(shape) > 1 for shape in packing.shapes) else 0
        samples = packing.leading(batch_dims)
    except (TypeError, ValueError) as error:
        raise AuditError(str(error)) from None
    transition = f if isinstance(z0, Tensor) and packing.native else packed(f, packing)

    def model(start: Tensor) -> Any:
        return packing.unpack(solve(transition, start, config or SolverConfig(), samples).z)

    origin = Origin(Source(name=name or _name_of(f)), Data(name="given state"))
    return _run(model, f, Call((packing.pack(z0),)), plan, origin, baseline)


def _require(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise AuditError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def _settings(settings: Settings | None, changes: dict[str, Any]) -> Settings:
    _require("settings", settings, Settings)
    return (settings or Settings.find()).replace(**changes)


def _bundled(name: str) -> Data:
    try:
        info = load_tabular_dataset(name).info
    except (KeyError, ValueError) as error:
        raise AuditError(str(error)) from None
    return Data(
        name=name, note=info.copy, source=info.source, licence=info.licence, citation=info.citation
    )


def _name_of(model: object) -> str:
    return getattr(model, "__name__", type(model).__name__).strip("<>")


def _run(
    model: Callable[..., Any],
    f: Callable[[Any], Any] | None,
    inputs: Any,
    plan: Plan,
    origin: Origin,
    baseline: Report | str | Path | None,
    labels: Any = None,
) -> Report:
    """Return the report on `model`. `f` is given if the model does nothing but solve it."""
    earlier = Report.load(baseline) if isinstance(baseline, str | Path) else baseline
    _require("baseline", earlier, Report)
    # A subject notes its modules' modes, which an audit in another thread may have switched.
    with TURN, progress_bar() as progress:
        subject = Subject(model, holder=f)
        return run_audit(
            subject, inputs, plan, origin, labels=labels, baseline=earlier, progress=progress
        )
