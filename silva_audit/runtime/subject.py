"""The model under audit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import AuditError, describe
from .belongings import Belongings
from .binding import forward_of, signature_of
from .call import Call
from .isolation import own_randomness, states_outside_torch, without_cudnn
from .masks import real_positions
from .own_generators import restoring, states_of_others
from .references import reachable
from .snapshot import Snapshot, held_tensors
from .variables import Place, is_number, variables_of
from .weights import keeper_of, keeping_weights

Kind = TypeVar("Kind")


class Subject:
    """A callable and the modules behind it, put back into the same state before every pass.

    Attributes:
        model: what is called.
        forward: the function whose signature the inputs are bound to.
        root: the model as a module. For a plain function, it gathers the modules that `holder`
            (by default the function itself) refers to.
        paths: each submodule's dotted path, by its `id`.
        frozen: the modules that were in eval mode in a training model, and so stay in it.
        device: where the model is while it is borrowed, if that is one place.
        given: what its variables held when it was borrowed.
    """

    def __init__(self, model: Callable[..., Any], holder: Any = None) -> None:
        self.model = model
        self.root = _root_of(model if holder is None else holder)
        self.is_one_solve = holder is not None
        """Whether the model only solves `holder`, a transition with its data bound in."""
        self.forward = forward_of(model)
        self.paths = {
            id(module): path.replace("_orig_mod.", "") for path, module in self.root.named_modules()
        }
        self.frozen = [m for m in self.root.modules() if self.root.training and not m.training]
        self.device: torch.device | None = None
        self.given: dict[Place, Any] = {}
        self._borrows = 0
        self._generators: list[Any] = []
        self._by_kind: dict[type, list[Any]] = {}

    def modules_of(self, kind: type[Kind]) -> list[Kind]:
        """Return the modules of a kind. The model is searched once, however many solves ask."""
        if kind not in self._by_kind:
            self._by_kind[kind] = [each for each in self.root.modules() if isinstance(each, kind)]
        return self._by_kind[kind]

    @contextmanager
    def borrowed(self, device: str | None) -> Iterator[None]:
        """Move the model to `device`, and leave it as it was found, whatever happens."""
        if any(map(nn.parameter.is_lazy, self.root.parameters())):
            raise AuditError("the model has lazy layers with no weights yet; run it once first")
        if any(parameter.is_meta for parameter in self.root.parameters()):
            raise AuditError("the model is on the meta device, so it has no weights; load some")
        # A custom backward pass may add to these in place, so they are put out of its reach.
        gradients = [(p, p.grad) for p in self.root.parameters() if p.grad is not None]
        modes = [(module, module.training) for module in self.root.modules()]
        original, stack = None, ExitStack()
        self._borrows += 1
        try:
            self._generators = Belongings(self.root).generators
            stack.enter_context(restoring(self._generators))
            self.given = {place: each.value for place, each in variables_of(self.root).items()}
            for parameter, _ in gradients:
                parameter.grad = None
            self._snapshot = original = Snapshot(self.root)
            if device is not None:
                _move(self.root, _usable(device))
                # CUDA may have started only now, after the other generators were seeded.
                stack.enter_context(own_randomness(torch.initial_seed()))
                self.device, self._snapshot = torch.device(device), Snapshot(self.root)
            elif len(devices := _devices(self.root)) == 1:
                self.device = devices.pop()
            stack.enter_context(keeping_weights(self.root, self._snapshot))
            if any(isinstance(module, nn.RNNBase) for module in self.root.modules()):
                stack.enter_context(without_cudnn())
            yield
        finally:
            self._borrows -= 1
            stack.close()
            if original:
                try:
                    _set_modes(modes)
                finally:
                    original.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient

    def reset(self, train: bool) -> None:
        """Undo the last pass. Modules that were frozen in a training model stay frozen."""
        self._snapshot.restore()
        self.root.train(train)
        for module in self.frozen:
            module.training = False

    def has_its_parameters(self) -> bool:
        """Return whether the parameters are known to have the values that `reset` gives them."""
        return self._borrows > 0 and self._snapshot.has_same_parameters()

    def moved_parameters(self) -> list[tuple[Tensor, Tensor]]:
        """Return each parameter that `reset` would give other values, and those values."""
        return self._snapshot.moved_parameters() if self._borrows else []

    def changed_places(self) -> set[Place]:
        """Return where the model holds another value than `reset` would give it."""
        changed = set()
        for place, (value, _) in variables_of(self.root).items() if self._borrows else ():
            if value is None or is_number(value):
                if value is not self.given.get(place):
                    changed.add(place)
            elif not self._snapshot.has_a_copy_of(value):
                changed.add(place)
        return changed

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Start the global generators and the model's own from a seed, and put them back after."""
        with own_randomness(seed), restoring(self._generators, seed):
            yield

    def states_outside_torch(self) -> tuple[Any, ...]:
        """Return the states of Python's and NumPy's generators, global or the model's own."""
        return *states_outside_torch(), states_of_others(self._generators)

    @contextmanager
    def in_a_pass(self) -> Iterator[None]:
        """Let the solves of the block come back to the weights as it leaves them."""
        keeper = keeper_of(self.root)
        with keeper.following_a_pass() if keeper else nullcontext():
            yield

    @property
    def dtype(self) -> torch.dtype | None:
        """Return the one floating dtype of the parameters, or else of the buffers, if any."""
        tensors: list[Tensor] = list(self.root.parameters())
        if not tensors:
            tensors = [tensor for _, _, tensor in held_tensors(self.root)]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return dtypes.pop() if len(dtypes) == 1 else None

    def prepared(self, call: Call, cast: bool = True) -> Call:
        """Return a copy of the inputs that the model may overwrite, on its device.

        With `cast`, floating-point tensors also get the model's dtype.
        """
        dtype = self.dtype if cast else None

        def convert(tensor: Tensor) -> Tensor:
            wanted = dtype if tensor.is_floating_point() else None
            return tensor.detach().to(device=self.device, dtype=wanted, copy=True)

        return call.map(convert)

    def real_positions(self, call: Call, name: str | None) -> Tensor | None:
        """Return which positions of a call are not padding; see `masks.real_positions`."""
        arguments = signature_of(self.forward).by_name(call)
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, Mapping):  # Such as a whole batch that is passed as one dict.
                arguments = {**value, **arguments}
        return real_positions(arguments, name)

    def graph_ids(self, call: Call) -> Tensor | None:
        """Return the call's `batch` argument, of shape (nodes,), which gives each node's graph."""
        named = signature_of(self.forward).by_name(call)
        values = (*call.args, *call.kwargs.values())
        graphs = [getattr(v, "batch", None) for v in values if hasattr(v, "edge_index")]
        for ids in (named.get("batch"), *graphs):
            if isinstance(ids, Tensor) and ids.ndim == 1 and not ids.is_floating_point():
                return ids
        return None


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Call `train` with each module's mode, root first, to undo what it does outside the model."""
    for index, (module, is_training) in enumerate(modes):
        if index == 0 or module.training != is_training:
            with suppress(Exception):  # A `train` that raises has been reported by the audit.
                module.train(is_training)


def _root_of(model: Any) -> nn.Module:
    """Return the module behind a callable, or a new one that holds all those it refers to."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        return owner
    root = nn.Module()
    for name, value in reachable(model):
        if isinstance(value, nn.Module) and value not in root.modules():
            unique = name if name not in root._modules else f"{name}_{len(root._modules)}"
            root._modules[unique] = value
    root.training = all(child.training for child in root.children())
    return root


def _devices(root: nn.Module) -> set[torch.device]:
    """Return the devices of the parameters, or of the buffers if there are none."""
    if devices := {parameter.device for parameter in root.parameters()}:
        return devices
    return {buffer.device for buffer in root.buffers()}


def _move(root: nn.Module, device: torch.device) -> None:
    """Do `root.to(device)`, with plain attributes too, in a way that a `Snapshot` can undo."""
    for _, _, tensor in held_tensors(root):
        if tensor.device != device and tensor.is_leaf and tensor.layout == torch.strided:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.to(device)
    root.to(device)
    for module in root.modules():
        for name, value in vars(module).items():
            held = Call((value,))
            if name != "_modules" and any(tensor.device != device for tensor in held.tensors):
                vars(module)[name] = held.map(lambda tensor: tensor.to(device)).args[0]


def _usable(device: str) -> torch.device:
    """Return the device of this name, once a tensor has been made on it."""
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise AuditError(f"cannot use the device {device!r}: {describe(error)}") from None
