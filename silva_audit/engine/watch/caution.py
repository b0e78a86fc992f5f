"""Running a model's code in the middle of someone's training, which must not notice."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...capture.recorder import unheard
from ...errors import AuditError
from ...runtime.isolation import TURN, leaving_no_trace
from ...runtime.own_generators import is_a_generator, restoring
from ...runtime.references import reachable


def is_real_forward_pass() -> bool:
    """Return False where a solve is not the training's own, or its tensors hold no plain values.

    That is in an audit, in a checkpoint's repeat of the forward pass, and under a tracer or a
    transform such as `vmap`.
    """
    turn: Any = TURN
    return not (
        turn._is_owned()
        or torch._C._current_graph_task_id() != -1
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def uncounted() -> AbstractContextManager[object]:
    """Return a context whose operations a selective checkpoint around it does not count."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


class Caution:
    """Lets a model's code run once more, and undoes all that it does."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._generators: dict[int, Any] = {}
        self._is_sharded = False
        self.inspect()

    def inspect(self, function: Any = None) -> None:
        """Find the random generators that the model or a function holds. It takes a while."""
        holders = [*self._model.modules(), *(value for _, value in reachable(function))]
        held = [value for each in holders for value in _attributes(each)]
        values = [*holders, *held]
        kinds = {kind for kind in set(map(type, values)) if is_a_generator(kind)}
        self._generators |= {id(each): each for each in values if type(each) in kinds}
        self._is_sharded = _is_sharded(self._model)

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Run a block without gradients, and hidden from all that follows the training's own work.

        Afterwards the model's attributes and buffers, and the random generators, are as they were.
        """
        if self._is_sharded:
            raise AuditError(
                "the weights are sharded over processes, so it cannot call the model; "
                "audit the checkpoints instead"
            )
        with ExitStack() as stack:
            stack.enter_context(uncounted())
            stack.enter_context(_outside_checkpoints())
            stack.enter_context(unheard())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # A weight that autocast cached here would have no gradient when the model uses it.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(restoring(list(self._generators.values())))
            stack.enter_context(leaving_no_trace(self._model))
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                stack.enter_context(_Alone())  # type: ignore[no-untyped-call]
            yield


class _Alone(TorchDispatchMode):
    """Refuses to talk to other processes. They would not answer, or would take it for training."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if "c10d" in func.namespace:
            raise AuditError("the model talks to other processes here, so it cannot be run again")
        return func(*args, **(kwargs or {}))


def _outside_checkpoints() -> AbstractContextManager[object]:
    """Return a context whose saved tensors a checkpoint around it does not take for its own."""
    try:
        with disable_saved_tensors_hooks("a probe"):  # It raises if there are hooks.
            return nullcontext()  # Ours would keep f from using torch.func.
    except RuntimeError:
        return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _attributes(holder: object) -> Iterable[object]:
    return vars(holder).values() if hasattr(holder, "__dict__") else ()


def _is_sharded(model: nn.Module) -> bool:
    """Return whether FSDP, tensor parallelism or DeepSpeed's third stage holds the weights."""
    if any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()):
        return True
    marks = ("device_mesh", "ds_id", "_fsdp_flattened")
    return any(hasattr(parameter, mark) for parameter in model.parameters() for mark in marks)
