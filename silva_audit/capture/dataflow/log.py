"""The tensor operations of one pass, and what each read and wrote. It holds no tensor."""

from array import array
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .calls import CallTree
from .geometry import Geometry

OUTSIDE = -1
"""The writer of a value that no recorded operation made, such as an input or a weight."""
NO_VALUE = -1
"""What an operation reads of a tensor that gives it only a shape, or that it overwrites."""

Item = TypeVar("Item", bound=Hashable)


class Read(NamedTuple):
    """One tensor argument: which value it is a view of, and where in that value it lies."""

    value: int
    geometry: int
    offset: int


class Form(NamedTuple):
    """An operation without its tensors' values, wherever in the code it stands."""

    name: str
    """The operator's, without the underscore of an in-place one."""
    func: Any
    scalars: tuple[Any, ...]
    """The other arguments, each after its position or its keyword."""
    shapes: tuple[tuple[int, ...], ...]
    in_backward: bool = False


class Stranger(NamedTuple):
    """A floating-point value that is neither the model's nor an input, and that no op computed."""

    value: int
    op: int
    site: int
    checksum: int
    is_number: bool = False
    """Whether it is made from Python's numbers, as most constants are."""


class FloatRead(NamedTuple):
    """Python's reading of a single float, which is often only for a log."""

    value: int
    moment: int


class Export(NamedTuple):
    """Floats that follow from the inputs leave torch, as a number, a list or an array."""

    value: int
    moment: int
    place: str
    is_single: bool
    is_a_count: bool
    """Whether it is a few whole numbers, as lengths are that come from a mask of floats."""


class Numbering(Generic[Item]):
    """Gives each distinct item a number, from 0."""

    def __init__(self) -> None:
        self._numbers: dict[Item, int] = {}
        self._items: list[Item] = []

    def number(self, item: Item) -> int:
        """Return an item's number."""
        number = self._numbers.setdefault(item, len(self._items))
        if number == len(self._items):
            self._items.append(item)
        return number

    def __getitem__(self, number: int) -> Item:
        return self._items[number]

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)


def draws(form: Form) -> bool:
    """Return whether an operator draws numbers, perhaps from a generator of its own."""
    # Fused attention has the tag for the sake of its dropout, which the global generator shows.
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(form.func, "tags", ())
    return is_tagged and "attention" not in form.name


class Log:
    """Operations and values, each by its number, in arrays of some tens of bytes an operation.

    A value is the content of a storage between two writes. Views are no operations: they only
    change the geometry with which a later operation reads.
    """

    def __init__(self, calls: CallTree, is_of_a_transition: bool) -> None:
        self.calls = calls
        self.is_of_a_transition = is_of_a_transition
        """Whether the pass is one call of an adapter's f, and not of the model."""
        self.all_keys: Numbering[tuple[int, Any]] = Numbering()
        self.all_forms: Numbering[Form] = Numbering()
        self.geometries: Numbering[Geometry] = Numbering()

        self.keys = array("i")
        """Each operation's site and operator, as a number. A loop repeats these."""
        self.forms, self.call_of, self.first_value = array("i"), array("i"), array("i")
        self._read_starts, self._reads = array("q", [0]), array("q")
        self.ticks = array("i")
        """When each operation ran, on a clock that a pass can keep without recording anything."""
        self.tick = 0
        """That clock: the calls so far of operators that `Operator.is_counted`."""

        self.writers, self.value_geometry = array("i"), array("i")
        self.value_offset = array("q")
        """Where in its storage each value begins."""
        self.from_inputs = bytearray()
        """Whether each value depends on the inputs."""
        self.overwritten = bytearray()
        """Whether each value was later changed in place."""
        self.held: dict[int, bool] = {}
        """The values that the model held as the pass began, and whether each is a parameter."""

        self.strangers: list[Stranger] = []
        self.escapes = array("i")
        """The moments, counted in operations, at which Python read a floating-point number."""
        self.last_seen: dict[int, int] = {}
        """The last moment at which Python read a value."""
        self.answers: dict[int, tuple[complex, list[int]]] = {}
        """Each number that Python got from an operator, and the values read, by the tick."""
        self.converted: set[int] = set()
        """The values that became a list, an array or an address."""
        self.survivors: list[int] = []
        """The values that outlived the pass."""
        self._escaped_values = array("i")
        self.exports: list[Export] = []
        self.has_alike_slices: dict[int, bool] = {}
        """For the values that are read slice by slice, whether all the slices were equal."""
        self.marks: dict[int, list[int]] = {}
        """The values that each `mark` gave as its state, by its moment."""

    def __len__(self) -> int:
        return len(self.keys)

    def has_the_operations_of(self, other: "Log") -> bool:
        """Return whether two passes ran the same operations in the same calls, and read alike."""
        return self._structure() == other._structure()

    def _structure(self) -> tuple[object, ...]:
        calls = self.calls
        return (
            (self.keys, self.forms, self.call_of, self.first_value, self._read_starts, self._reads),
            (list(self.all_keys), list(self.all_forms), list(self.geometries), self.ticks),
            (self.writers, self.value_geometry, self.value_offset, self.from_inputs, self.held),
            (self.overwritten, self.strangers, self.escapes, self.has_alike_slices, self.marks),
            (self.last_seen, self._escaped_values),
            (calls.sites, calls.callees, calls.parents, calls.callee_of, calls.last_op),
        )

    def add_value(self, writer: int, geometry: Geometry, from_inputs: bool, offset: int = 0) -> int:
        """Return the number of a new value."""
        self.value_offset.append(offset)
        self.writers.append(writer)
        self.value_geometry.append(self.geometries.number(geometry))
        self.from_inputs.append(from_inputs)
        self.overwritten.append(False)
        return len(self.writers) - 1

    def add_op(self, site: int, call: int, form: Form, reads: Iterable[Read], first: int) -> None:
        """Append an operation, whose values are numbered from `first`."""
        self.keys.append(self.all_keys.number((site, form.func)))
        self.forms.append(self.all_forms.number(form))
        self.call_of.append(call)
        self.ticks.append(self.tick)
        self.first_value.append(first)
        for read in reads:
            self._reads.extend(read)
        self._read_starts.append(len(self._reads))

    def add_float_read(self, value: int) -> None:
        """Note that Python reads a single float of a value, or of `NO_VALUE` if that is unknown."""
        self.escapes.append(len(self))
        self._escaped_values.append(value)

    def float_reads(self) -> list[FloatRead]:
        """Return Python's readings of single floats, in order."""
        reads = map(FloatRead, self._escaped_values, self.escapes)
        return [read for read in reads if read.value != NO_VALUE]

    def form(self, op: int) -> Form:
        """Return an operation's form."""
        return self.all_forms[self.forms[op]]

    def site(self, op: int) -> int:
        """Return an operation's site."""
        return self.all_keys[self.keys[op]][0]

    def geometry(self, value: int) -> Geometry:
        """Return the geometry of a whole value."""
        return self.geometries[self.value_geometry[value]]

    def reads(self, op: int) -> list[Read]:
        """Return what an operation read of each of its tensor arguments."""
        flat = self._reads[self._read_starts[op] : self._read_starts[op + 1]]
        return [Read(*flat[k : k + 3]) for k in range(0, len(flat), 3)]

    def values_read(self, op: int) -> list[int]:
        """Return the values that an operation depends on."""
        values = self._reads[self._read_starts[op] : self._read_starts[op + 1] : 3]
        return [value for value in values if value != NO_VALUE]

    def sources(self, op: int) -> list[int]:
        """Return the operations whose results an operation reads."""
        writers = (self.writers[value] for value in self.values_read(op))
        return [writer for writer in writers if writer != OUTSIDE]

    @cached_property
    def last_readers(self) -> list[int]:
        """The last operation to read each one's results, or -1. Ask once the pass has ended."""
        last = [-1] * len(self)
        for op in range(len(self)):
            for source in self.sources(op):
                last[source] = op
        return last

    def depends_on_weights(self, values: list[int]) -> bool:
        """Return whether one of these values is a parameter, or is computed from one."""
        ancestors = (op for op, is_one in enumerate(self.needed_for(values)) if is_one)
        return any(map(self.held.get, chain(values, *map(self.values_read, ancestors))))

    def needed_for(self, values: Iterable[int]) -> bytearray:
        """Return, for each operation, whether one of these values depends on it."""
        needed = bytearray(len(self))
        for value in values:
            if self.writers[value] != OUTSIDE:
                needed[self.writers[value]] = True
        for op in reversed(range(len(self))):
            if needed[op]:
                for source in self.sources(op):
                    needed[source] = True
        return needed
