"""Seeing which parameters and states a forward pass uses, and which get a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from silva_networks.solvers.backward import graph_nodes

from ..capture.recorder import active_recorder


class Tape(TorchFunctionMode):
    """Notes the parameters that a pass uses, and its differentiable tensors of certain shapes.

    Those that never leave an adapter's solve cannot be the state that the outputs see. To keep
    them would double the memory of an unrolled solve.
    """

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes
        self.used: set[int] = set()
        """The ids of the parameters."""
        self.states: dict[int, Tensor] = {}
        """The tensors, by their ids."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple):
            for argument in (*args, *(kwargs or {}).values()):
                for given in argument if isinstance(argument, list | tuple) else (argument,):
                    self._note(given)
            self._note(result)  # It may be used only within a solve.
        return result

    def _note(self, given: object) -> None:
        if isinstance(given, nn.Parameter):
            self.used.add(id(given))
        elif isinstance(given, Tensor) and given.grad_fn and given.shape in self._shapes:
            recorder = active_recorder()
            if recorder is None or not recorder.is_solving:
                self.states[id(given)] = given


def leaves_of(*tensors: Tensor) -> dict[int, Tensor]:
    """Return the tensors that receive a gradient from these, by id."""
    leaves = [node.variable for node in graph_nodes(*tensors) if hasattr(node, "variable")]
    return {id(leaf): leaf for leaf in leaves}
