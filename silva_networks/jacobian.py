"""The Jacobian of f at a state, as an operator, and the choice of autodiff route."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .field import Map
from .samples import Leading, Samples

Route = Literal["func", "autograd", "differences"]


@contextmanager
def plain_attention() -> Iterator[None]:
    """Fused attention kernels have no forward derivative and no second one."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


@contextmanager
def _outside_inference() -> Iterator[None]:
    """Leaving inference mode would also send a GPU's backward passes to another thread again."""
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        yield


def difference_step(dtype: torch.dtype) -> float:
    """The relative step at which a central difference's rounding and kinks both stay small."""
    return {torch.float64: 1e-5, torch.float32: 1e-3}.get(dtype, 6e-2)


def typical_entry(z: Tensor, samples: Samples) -> Tensor:
    """Each sample's root mean square, or 1 where that is zero or not finite."""
    rms = samples.norms(z) / samples.sizes.to(z.device).sqrt()
    return torch.where((rms > 0) & rms.isfinite(), rms, 1.0)


class Jacobian:
    """J = df/dz at z. `vjp(u)` is J^T u and `jvp(v)` is J v, both shaped like z.

    The route "auto" uses `torch.func`, and `torch.autograd` where that cannot differentiate f.
    "differences" needs no autodiff and has no `vjp`; its step follows each of `samples`' scale.
    """

    route: Route

    def __init__(
        self,
        f: Map,
        z: Tensor,
        route: Route | Literal["auto"] = "auto",
        samples: Samples | None = None,
    ) -> None:
        # f may overwrite its argument.
        self._f: Map = lambda state: f(state.clone())
        self._samples = samples or Leading(z.shape, 0)
        self._jvp: Map | None = None
        self.products = 0
        # A graph that is built once is several times quicker than forward mode, if both work.
        self._jvp_routes: list[Callable[[], Map]] = [self._double_backward]
        if route != "autograd":
            self._jvp_routes.insert(route == "auto", lambda: self._forward_mode)
        with _outside_inference():
            self.z = z.detach().clone()
            if route == "auto":
                try:
                    self._linearise("func")
                    self._vjp(torch.zeros_like(self.z))
                except Exception:  # torch.func refuses in many ways; a fault of f recurs below.
                    self._linearise("autograd")
            else:
                self._linearise(route)

    @property
    def precision(self) -> float:
        """The relative error of a product."""
        eps = torch.finfo(self.z.dtype).eps
        return eps / difference_step(self.z.dtype) if self.route == "differences" else eps

    def vjp(self, u: Tensor) -> Tensor:
        self.products += 1
        return self._vjp(u)

    def jvp(self, v: Tensor) -> Tensor:
        self.products += 1
        with _outside_inference():
            self._jvp = self._jvp or self._choose_jvp()
            return self._jvp(v.clone())

    def product(self, v: Tensor) -> Tensor:
        """J v or J^T v, whichever is cheaper: they have the same spectrum and norms."""
        return self.jvp(v) if self.route == "differences" else self.vjp(v)

    def separates(self, samples: Samples) -> bool:
        """Whether J is block diagonal over `samples`, so that it commutes with scaling each one."""
        if samples.count <= 1:
            return True
        generator = torch.Generator().manual_seed(0)
        v = torch.rand(self.z.shape, generator=generator, device="cpu").sub_(0.5).to(self.z)
        scales = torch.linspace(-2, 2, samples.count, device="cpu")[
            torch.randperm(samples.count, generator=generator, device="cpu")
        ]
        scales = samples.spread(scales.to(self.z))
        plain = self.product(v)
        gap = samples.norms(self.product(scales * v) - scales * plain)
        return not (gap > min(64 * self.precision, 0.1) * samples.norms(plain)).any()

    def _linearise(self, route: Route) -> None:
        self.route = route
        self._vjp: Map
        if route == "func":
            with torch.no_grad():
                transposed = torch.func.vjp(self._f, self.z)[1]
                # Hooks such as spectral norm's keep what they compute: leave them plain tensors.
                self._f(self.z)
            self._vjp = lambda u: transposed(u, create_graph=False)[0]
        elif route == "autograd":
            self._vjp = pullback(*recorded(self._f, self.z))
        else:
            self._vjp, self._jvp = _no_vjp, self._central_difference

    def _choose_jvp(self) -> Map:
        """The first route that is the transpose of `vjp`; forward mode can be silently wrong."""
        generator = torch.Generator().manual_seed(0)
        u, v = torch.randn((2, *self.z.shape), generator=generator, device="cpu").to(self.z)
        left = self._vjp(u) * v
        for build in self._jvp_routes:
            try:
                jvp = build()
                right = jvp(v) * u
            except Exception:  # An operation has no such derivative.
                continue
            known = left.isfinite() & right.isfinite()
            terms = torch.stack((left[known], right[known])).double()
            if (terms[0] - terms[1]).sum().abs() <= min(0.1, 1e3 * self.precision) * terms.norm():
                return jvp
        return self._central_difference

    def _forward_mode(self, v: Tensor) -> Tensor:
        with torch.no_grad(), plain_attention():
            tangent: Tensor = torch.func.jvp(self._f, (self.z,), (v,))[1]
        return tangent

    def _double_backward(self) -> Map:
        """J v as the derivative of the linear map u -> J^T u."""
        with torch.enable_grad(), plain_attention():
            u = torch.zeros_like(self.z, requires_grad=True)
            return pullback(
                torch.autograd.grad(*recorded(self._f, self.z), u, create_graph=True)[0], u
            )

    @torch.no_grad()
    def _central_difference(self, v: Tensor) -> Tensor:
        samples = self._samples
        ratio = typical_entry(self.z, samples) / typical_entry(v, samples)
        step = samples.spread(difference_step(v.dtype) * ratio).to(v.dtype)
        return (self._f(self.z + step * v) - self._f(self.z - step * v)) / (2 * step)


class _Thawing(TorchFunctionMode):
    """Copies tensors that were made in inference mode, which autograd refuses to keep."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.clone() if t.is_inference() else t, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def recorded(f: Map, z: Tensor) -> tuple[Tensor, Tensor]:
    """f(z) with its autograd graph, and the copy of z that is the graph's leaf."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = z.detach().clone().requires_grad_()
        try:
            return f(leaf.clone()), leaf
        except RuntimeError as error:
            if "Inference tensors" not in str(error):
                raise
        with _Thawing():
            return f(leaf.clone()), leaf


def pullback(output: Tensor, leaf: Tensor) -> Map:
    """u -> (d output / d leaf)^T u, through a graph that is kept for the next product."""
    if not output.requires_grad:
        return torch.zeros_like
    return lambda u: torch.autograd.grad(
        output, leaf, u, retain_graph=True, materialize_grads=True
    )[0]


def _no_vjp(u: Tensor) -> Tensor:
    raise NotImplementedError("finite differences give J v, not J^T u")
