"""The Jacobian of f at a state, as an operator, and the choice of autodiff route."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from . import tolerances
from .field import Map
from .precision import autocast_dtype
from .results import keeping_results
from .samples import Leading, Samples

Route = Literal["func", "autograd", "differences"]


@contextmanager
def plain_attention() -> Iterator[None]:
    """Turn fused attention kernels off: they have no forward derivative and no second one."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


@contextmanager
def _outside_inference() -> Iterator[None]:
    """Leave inference mode, but keep backward passes in this thread.

    Leaving it turns autograd's multithreading back on, which moves a GPU's passes to another.
    """
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        yield


def difference_step(dtype: torch.dtype) -> float:
    """Return the relative step at which a central difference's rounding and kinks stay small."""
    return tolerances.DIFFERENCE_STEPS.get(dtype, tolerances.HALF_PRECISION_DIFFERENCE_STEP)


def typical_entry(z: Tensor, samples: Samples) -> Tensor:
    """Return each sample's root mean square, (samples,), or 1 where that is zero or not finite."""
    rms = samples.norms(z) / samples.sizes.to(z.device).sqrt()
    return torch.where((rms > 0) & rms.isfinite(), rms, 1.0)


class Jacobian:
    """J = df/dz at z. `vjp(u)` is J^T u and `jvp(v)` is J v, both shaped like z.

    Args:
        f: A map from a state to one of the same shape.
        z: The state at which f is linearised. It is copied.
        route: "func" for `torch.func`, "autograd" for `torch.autograd`, or "auto" for the first
            of them that can differentiate f. "differences" needs no autodiff and has no `vjp`.
        samples: How z splits into samples. A finite difference's step follows each one's scale.

    Attributes:
        route: The route in use.
        products: How many products have been asked for.
        image: f(z) with its graph, on the route "autograd".
    """

    route: Route
    image: Tensor

    def __init__(
        self,
        f: Map,
        z: Tensor,
        route: Route | Literal["auto"] = "auto",
        samples: Samples | None = None,
    ) -> None:
        self._given_f = keeping_results(f)
        self._autocast_dtype = autocast_dtype(z)
        self._samples = samples or Leading(z.shape, 0)
        self._jvp: Map | None = None
        self.products = 0
        # A graph that is built once is several times quicker than forward mode, if both work.
        self._jvp_routes: list[Callable[[], Map]] = [self._double_backward]
        if route == "func":
            self._jvp_routes.insert(0, lambda: self._forward_mode)
        else:
            self._jvp_routes.append(lambda: self._forward_mode)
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
        eps = torch.finfo(self._autocast_dtype or self.z.dtype).eps
        return eps / difference_step(self.z.dtype) if self.route == "differences" else eps

    def vjp(self, u: Tensor) -> Tensor:
        """Return J^T u."""
        self.products += 1
        return self._vjp(u)

    def jvp(self, v: Tensor) -> Tensor:
        """Return J v. The first call chooses how."""
        self.products += 1
        with _outside_inference():
            self._jvp = self._jvp or self._choose_jvp()
            return self._jvp(v.clone())

    def product(self, v: Tensor) -> Tensor:
        """Return J v or J^T v, whichever is cheaper: they have the same spectrum and norms."""
        return self.jvp(v) if self.route == "differences" else self.vjp(v)

    def separates(self, samples: Samples) -> bool:
        """Return whether J is block diagonal over `samples`, so that none affects another.

        It is if J D v = D J v for a random v, where D scales each sample by a different number.
        """
        if samples.count <= 1:
            return True
        generator = torch.Generator().manual_seed(0)
        v = torch.rand(self.z.shape, generator=generator, device="cpu").sub_(0.5).to(self.z)
        largest = tolerances.COUPLING_SCALE
        order = torch.randperm(samples.count, generator=generator, device="cpu")
        scales = torch.linspace(-largest, largest, samples.count, device="cpu")[order]
        scales = samples.spread(scales.to(self.z))
        plain = self.product(v)
        gap = samples.norms(self.product(scales * v) - scales * plain)
        allowed = self._allowed_gap(tolerances.COUPLING_IN_PRECISIONS)
        return not (gap > allowed * samples.norms(plain)).any()

    def _f(self, z: Tensor) -> Tensor:
        """Return f(z), and leave z as it is even if f overwrites its argument."""
        return self._given_f(z.clone())

    def _allowed_gap(self, precisions: float) -> float:
        """Return the relative gap that a check puts down to rounding."""
        return min(precisions * self.precision, tolerances.LARGEST_RELATIVE_GAP)

    def _linearise(self, route: Route) -> None:
        """Run f once by this route, and keep what later products need."""
        self.route = route
        self._vjp: Map
        if route == "func":
            with torch.no_grad():
                transposed = torch.func.vjp(self._f, self.z)[1]
                # Hooks such as spectral norm's keep what they compute: leave them plain tensors.
                self._f(self.z)
            self._vjp = lambda u: transposed(u, create_graph=False)[0]
        elif route == "autograd":
            graph = call_with_graph(self._given_f, self.z)
            self._vjp, self.image = pullback(*graph), graph[0]
            # The same graph serves J v too, unless it holds a fused kernel.
            self._jvp_routes.insert(0, partial(_pushforward, *graph))
        else:
            self._vjp, self._jvp = _no_vjp, self._central_difference

    def _choose_jvp(self) -> Map:
        """Return the first route to J v that passes <u, J v> = <J^T u, v>, or central differences.

        The check is needed because forward mode can be silently wrong.
        """
        generator = torch.Generator().manual_seed(0)
        u, v = torch.randn((2, *self.z.shape), generator=generator, device="cpu").to(self.z)
        left = self._vjp(u) * v
        allowed = self._allowed_gap(tolerances.TRANSPOSE_IN_PRECISIONS)
        for build in self._jvp_routes:
            try:
                jvp = build()
                right = jvp(v) * u
            except Exception as error:  # An operation has no such derivative.
                if build == self._double_backward and "scaled_dot_product" in str(error):
                    # f calls the fused kernel itself, as a replay does. Forward mode would fail on
                    # it too, after a second spent importing torch's compiler.
                    break
                continue
            if _have_one_sum(left, right, allowed):
                return jvp
        return self._central_difference

    def _forward_mode(self, v: Tensor) -> Tensor:
        with torch.no_grad(), plain_attention():
            tangent: Tensor = torch.func.jvp(self._f, (self.z,), (v,))[1]
        return tangent

    def _double_backward(self) -> Map:
        """Return the map v -> J v, from a new graph of f without fused attention."""
        with plain_attention():
            return _pushforward(*call_with_graph(self._given_f, self.z))

    @torch.no_grad()
    def _central_difference(self, v: Tensor) -> Tensor:
        """Return (f(z + h v) - f(z - h v)) / 2h, with a step h for each sample."""
        samples = self._samples
        ratio = typical_entry(self.z, samples) / typical_entry(v, samples)
        step = samples.spread(difference_step(v.dtype) * ratio).to(v.dtype)
        move = step * v
        return (self._given_f(self.z + move) - self._given_f(self.z - move)) / (2 * step)


class _CopyInferenceTensors(TorchFunctionMode):
    """Copies tensors that were made in inference mode, which autograd refuses to keep."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.clone() if t.is_inference() else t, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def call_with_graph(f: Map, z: Tensor) -> tuple[Tensor, Tensor]:
    """Return f(z) with its autograd graph, and the copy of z that is the graph's leaf."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = z.detach().clone().requires_grad_()
        try:
            return f(leaf.clone()), leaf
        except RuntimeError as error:
            if "Inference tensors" not in str(error):
                raise
        with _CopyInferenceTensors():
            return f(leaf.clone()), leaf


def pullback(output: Tensor, leaf: Tensor) -> Map:
    """Return the map u -> (d output / d leaf)^T u. It keeps the graph for the next product."""
    if not output.requires_grad:
        return torch.zeros_like
    return lambda u: torch.autograd.grad(
        output, leaf, u, retain_graph=True, materialize_grads=True
    )[0]


def _pushforward(output: Tensor, leaf: Tensor) -> Map:
    """Return the map v -> (d output / d leaf) v, as the derivative of the linear map u -> J^T u."""
    with torch.enable_grad():
        u = torch.zeros_like(leaf, requires_grad=True)
        return pullback(torch.autograd.grad(output, leaf, u, create_graph=True)[0], u)


def _have_one_sum(left: Tensor, right: Tensor, allowed: float) -> bool:
    """Return whether two tensors' sums agree to a share of their norm, where both are finite."""
    work = torch.promote_types(left.dtype, torch.float32)
    terms = torch.stack((left.flatten(), right.flatten())).to(work)
    terms.masked_fill_(~terms.isfinite().all(0), 0)
    terms /= terms.abs().max().clamp(min=torch.finfo(work).tiny)  # Its squares must not overflow.
    return bool((terms[0] - terms[1]).sum().abs() <= allowed * terms.norm())


def _no_vjp(u: Tensor) -> Tensor:
    raise NotImplementedError("finite differences give J v, not J^T u")
