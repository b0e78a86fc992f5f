"""What the parts of a SILVA transition say about its stability."""

import torch

from silva_networks.jacobian import Jacobian
from silva_networks.krylov import Gauge

from .lipschitz import contraction_bound
from .site import Site
from .stability import search


def measure_branches(site: Site) -> None:
    """The worst sample's damped radius with each branch left out of J, and the proved bound."""
    field, radii = site.found.transition, site.point.damped_radius
    if field is None:
        return
    site.point.contraction_bound = contraction_bound(field, site.z)
    if not site.trusts_autodiff or not any(radii):
        return
    worst = torch.tensor([radius or 0.0 for radius in radii], device="cpu").argmax().view(1)
    gauge = Gauge(site.found.solver.alpha, rtol=1e-2, limit=torch.inf)
    for term, record in zip(field.terms, site.point.terms, strict=True):
        if any(term is branch for branch in field.branches):
            jacobian = Jacobian(field.holding(term), site.z, "autograd")
            record.radius_without = search(site, [gauge], jacobian, worst).value[0, worst].item()
