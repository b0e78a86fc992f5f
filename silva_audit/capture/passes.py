"""Running the model once, with every adapter listening."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from silva_networks.solvers import SolverConfig

from ..errors import AuditError, describe
from ..inputs import Call
from ..isolation import own_randomness
from ..subject import Subject
from . import discovered, marked, silva, torchdeq
from .session import Key, Session

ADAPTERS: list[Callable[[Session], AbstractContextManager[None]]] = [
    silva.adapter,
    torchdeq.adapter,
    marked.adapter,
    discovered.adapter,
]


@dataclass
class Runner:
    """Repeatable passes over a subject. `bare` is a subject that is one solve and nothing else."""

    subject: Subject
    seed: int
    bare: bool = False
    configs: dict[Key, SolverConfig] = field(default_factory=dict)

    def capture(
        self, call: Call, *, train: bool = False, tape: AbstractContextManager[object] | None = None
    ) -> Session:
        """A pass and its equilibria, in solve order. With a `tape`, autograd records it."""
        session = self._run(call, train, None, {}, tape)
        if session.loops:
            unexplained = session.unexplained
            session = self._run(call, train, session.loops, {}, tape)
            session.unexplained += unexplained
        session.equilibria.sort(key=lambda found: found.time)
        seen: Counter[str] = Counter()
        for found in session.equilibria:
            seen[found.name] += 1
            found.name += f"#{seen[found.name]}" if seen[found.name] > 1 else ""
        return session

    def steer(self, like: Session, call: Call, states: Mapping[Key, Tensor]) -> Session:
        """The eval pass `like` again, with some solves returning the given states."""
        return self._run(call, False, like.loops or [], states, None)

    def _run(
        self,
        call: Call,
        train: bool,
        loops: object,
        states: Mapping[Key, Tensor],
        tape: AbstractContextManager[object] | None,
    ) -> Session:
        subject = self.subject
        subject.reset(train)
        call = subject.prepared(call, cast=not self.bare)
        session = Session(subject, call, states, self.configs, loops, discover=not self.bare)
        with ExitStack() as stack:
            stack.enter_context(own_randomness(self.seed))
            stack.enter_context(torch.set_grad_enabled(tape is not None))
            stack.enter_context(tape or nullcontext())
            torchdeq.refresh(subject.root)
            for adapter in ADAPTERS:
                stack.enter_context(adapter(session))
            try:
                session.output = subject.model(*call.args, **call.kwargs)
            except (Exception, SystemExit) as error:
                shapes = ", ".join(str(tuple(tensor.shape)) for tensor in call.tensors)
                raise AuditError(
                    f"the model's forward pass failed on inputs of shape {shapes or 'none'}: "
                    f"{describe(error)}"
                ) from error
        return session
