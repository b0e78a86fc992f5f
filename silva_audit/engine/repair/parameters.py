"""Which of a model's parameters are those of a transition.

For a SILVA point or a TorchDEQ core, they are those that f reads, also through weight or spectral
normalisation, and those of the layer that injects the inputs. For a hand-written loop they are
those that f reads. If it reads weights that are computed before the loop, those and the injecting
layer count too. Buffers, the head, earlier layers and frozen layers stay as they are.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from silva_networks.packing import is_inexact
from silva_networks.solvers.backward import graph_nodes

from ...capture.equilibrium import Equilibrium
from ...capture.runner import Runner
from ...runtime.call import Call, tensors_in
from ...runtime.subject import Subject
from .shortcuts import has_shortcut

_LOOKUPS = ("EmbeddingBackward", "EmbeddingBagBackward")
"""The autograd nodes through which integer inputs, which have no node, enter the graph."""


@dataclass(frozen=True)
class Weights:
    """The parameters of one point's f, by their names in the model."""

    names: frozenset[str]
    are_derived: bool
    """Whether f reads some only through tensors that are computed before the solve, such as a
    normalised matrix. A captured f then goes stale as soon as they change."""
    reach_output: bool
    """Whether the model's own code, in eval mode, gives its output a gradient in any of them."""


def weights_by_point(runner: Runner, call: Call) -> dict[str, Weights]:
    """Return the parameters that each point's f reads, itself or through derived weights.

    The layer that injects the inputs counts too, wherever f is captured anew for each step. All
    that is upstream of that layer is left out.
    """
    subject = _TracedInputs(runner.subject.model)
    with subject.borrowed(None):
        runner = replace(runner, subject=subject)
        names = {id(value): name for name, value in subject.root.named_parameters()}
        direct = {
            equilibrium.name: _leaves(graph_nodes(_step(equilibrium)[1])) & names.keys()
            for equilibrium in runner.capture(call).checked().equilibria
        }
        taped = runner.capture(call, tape=nullcontext())
        trained = _leaves(graph_nodes(*tensors_in(taped.output)))
        graphs = {each.name: _Graph(*_step(each), subject.marker) for each in taped.equilibria}
    shortened = {each.name for each in taped.equilibria if has_shortcut(each)}
    own = {point: set(leaves) for point, leaves in direct.items()}
    for point in own.keys() & graphs.keys():
        own[point] |= graphs[point].weights() & names.keys()
    in_transitions = set[int]().union(*own.values())
    weights = {}
    for point, leaves in own.items():
        are_derived = leaves != direct[point]
        if leaves and (are_derived or point in shortened):
            leaves |= (graphs[point].injection() & names.keys()) - in_transitions
        named = frozenset(names[leaf] for leaf in leaves)
        weights[point] = Weights(named, are_derived, reach_output=bool(leaves & trained))
    return weights


class _TracedInputs(Subject):
    """A subject whose floating-point inputs depend on `marker`, so that graphs show their use."""

    marker = torch.zeros((), requires_grad=True)

    def prepared(self, call: Call, cast: bool = True) -> Call:
        with torch.enable_grad():
            copies = super().prepared(call, cast)
            return copies.map(lambda each: each + self.marker if is_inexact(each) else each)


def _step(equilibrium: Equilibrium) -> tuple[Tensor, Tensor]:
    """Return the state as a leaf, and f of it with its graph."""
    equilibrium.bindings.restore()
    z = equilibrium.z.nan_to_num(0, 0, 0).requires_grad_()
    with torch.enable_grad():
        return z, equilibrium.f(z)


def _leaves(nodes: Iterable[Any]) -> set[int]:
    """Return the `id` of each leaf tensor among these autograd nodes."""
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


class _Graph:
    """The autograd graph behind one call of f, back to the inputs, which depend on `marker`."""

    def __init__(self, z: Tensor, fz: Tensor, marker: Tensor) -> None:
        nodes = list(graph_nodes(fz))
        self._sources = {n: [s for s, _ in n.next_functions if s is not None] for n in nodes}
        consumers: dict[Any, list[Any]] = {node: [] for node in nodes}
        for node, sources in self._sources.items():
            for source in sources:
                consumers[source].append(node)

        def node_of(leaf: Tensor) -> list[Any]:
            return [node for node in nodes if getattr(node, "variable", None) is leaf]

        lookups = [node for node in nodes if node.name().startswith(_LOOKUPS)]
        from_state = _reached(node_of(z), consumers)
        self._from_inputs = _reached([*node_of(marker), *lookups], consumers)
        self._operands = self._sources_of(from_state) - from_state
        """What meets the state, without depending on it."""

    def weights(self) -> set[int]:
        """Return the leaves behind the operands that do not come from the inputs."""
        return _leaves(_reached(self._operands - self._from_inputs, self._sources))

    def injection(self) -> set[int]:
        """Return the leaves of the last layers with weights on the way from the inputs."""
        up_to_weights = {
            node: sources if self._from_inputs.issuperset(sources) else []
            for node, sources in self._sources.items()
        }
        last = _reached(self._operands & self._from_inputs, up_to_weights)
        return _leaves(_reached(self._sources_of(last) - self._from_inputs, self._sources))

    def _sources_of(self, nodes: Iterable[Any]) -> set[Any]:
        return {source for node in nodes for source in self._sources[node]}


def _reached(starts: Iterable[Any], neighbours: dict[Any, list[Any]]) -> set[Any]:
    """Return the nodes that can be reached from `starts`, themselves included."""
    pending, reached = list(starts), set()
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            pending += neighbours[node]
    return reached
