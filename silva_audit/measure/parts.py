"""What a transition is made of, for the report and its citations."""

from typing import Annotated

from torch import nn

from silva_networks import SILVACortexNetwork

from ..report.evidence import Term
from ..report.record import EITHER, FIRST
from .blame import modules_called
from .measurement import Measurement, PointFields, Records
from .probe import Probe
from .tape import Tape


class Parts(PointFields):
    """The terms of a SILVA transition, the link into it, and the kinds of module that f calls."""

    terms: Annotated[list[Term], FIRST]
    link: Annotated[str | None, FIRST]
    modules: Annotated[list[str], FIRST]
    weightless: Annotated[bool, EITHER]


def describe_parts(probe: Probe, records: Records) -> Parts:
    """Return the parts of f, from its SILVA terms and from one call of it."""
    equilibrium = probe.equilibrium
    terms = equilibrium.silva_field.terms if equilibrium.silva_field else []
    with Tape(set()) as tape:
        modules = modules_called(probe.subject, lambda: probe.f(probe.z))
    has_weights = modules or tape.used or equilibrium.has_derived_weights
    weightless = equilibrium.source == "discovered" and not has_weights
    for term in terms[1:]:  # The first is the stimulus, which is computed before the solve.
        for source in term.sources:
            if isinstance(source, nn.Module):
                modules += source.modules()
    kinds = {type(module).__name__ for module in modules}
    if any(map(_is_spectrally_normalised, modules)):
        kinds.add("SpectralNorm")
    return Parts(
        terms=[
            Term(
                role=term.role,
                path=".".join(filter(None, (equilibrium.path, term.path))),
                kind=", ".join(map(_kind, term.sources)),
            )
            for term in terms
        ],
        link=_link(probe),
        modules=sorted(kinds),
        weightless=weightless,
    )


TERMS = Measurement("terms", describe_parts, cost="worst-samples", always=True)


def _link(probe: Probe) -> str | None:
    """Return the kind of module that feeds this point in a cortex network."""
    for network in probe.subject.modules_of(SILVACortexNetwork):
        assert isinstance(network, SILVACortexNetwork)
        for link, layer in zip(network.links, network.layers[1:], strict=True):
            if probe.subject.paths[id(layer)] == probe.equilibrium.path:
                return _kind(link)
    return None


def _is_spectrally_normalised(module: nn.Module) -> bool:
    """Return whether it is, by torch's hook, TorchDEQ's attribute or torch's parametrisation."""
    carriers = (*module._forward_pre_hooks.values(), getattr(module, "_deq_norm", None), module)
    return any(type(carrier).__name__.endswith("SpectralNorm") for carrier in carriers)


def _kind(source: object) -> str:
    return getattr(source, "__name__", type(source).__name__)
