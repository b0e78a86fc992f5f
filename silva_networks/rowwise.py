"""A transition that can be computed for some rows of the state alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor


class Rowwise(ABC):
    """A transition in which row i of f(z) depends on no other row of z."""

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor:
        """Return f(z), for the whole state."""

    @abstractmethod
    def on_rows(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the map z[rows] -> f(z)[rows], for indices along the first axis."""


class WithArguments(Rowwise):
    """The transition z -> f(z, *args), where each argument has a row for each row of z."""

    def __init__(self, f: Callable[..., Tensor], args: Sequence[Tensor], z0: Tensor) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple of tensors, not a {type(args).__name__}")
        for position, argument in enumerate(args):
            if not isinstance(argument, Tensor):
                raise TypeError(f"args[{position}] must be a tensor, not {type(argument).__name__}")
            if argument.shape[:1] != z0.shape[:1]:
                raise ValueError(
                    f"args[{position}] has shape {tuple(argument.shape)}, but needs a row for each "
                    f"of the {len(z0)} samples. Let f itself hold what all samples share"
                )
        self.f, self.args = f, tuple(args)

    def __call__(self, z: Tensor) -> Tensor:
        return self.f(z, *self.args)

    def on_rows(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        args = [argument.index_select(0, rows.to(argument.device)) for argument in self.args]

        def on_these_rows(z: Tensor) -> Tensor:
            try:
                return self.f(z, *args)
            except Exception as error:
                error.add_note(
                    f"f was called on {len(rows)} of the rows, as `args` allows. Pass every tensor "
                    "that has a row for each sample in `args`, or set retire_settled=False."
                )
                raise

        return on_these_rows
