"""What a repair is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import AuditError
from . import tolerances as tol


@dataclass(frozen=True)
class Request:
    """The choices that a repair has beyond those of an audit; `repair` explains each.

    Attributes:
        stores_settings: whether solver settings will travel with the repaired model. They do not
            in a file of weights.
        factory: the words that say how the model was built. A checkpoint holds only for the same.
    """

    max_steps: int | None = None
    allowed_loss: float = tol.ALLOWED_LOSS
    rounds: int = tol.ROUNDS
    checkpoint: Path | None = None
    stores_settings: bool = True
    factory: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.max_steps is not None and not _is_at_least(self.max_steps, int, 2):
            raise AuditError(f"max-steps must be a whole number, 2 or more, not {self.max_steps!r}")
        if not _is_at_least(self.rounds, int, 0):
            raise AuditError(f"rounds must be a whole number, 0 or more, not {self.rounds!r}")
        if not (_is_at_least(self.allowed_loss, int | float, 0) and self.allowed_loss < 1):
            raise AuditError(
                "allowed-loss must be at least 0 and below 1, where 0.01 is one point, not "
                f"{self.allowed_loss!r}"
            )

    @property
    def flags(self) -> list[str]:
        """The command's flags for the choices that are not the defaults."""
        names = ("max_steps", "allowed_loss", "rounds")
        changed = [name for name in names if getattr(self, name) != getattr(Request, name)]
        return [f"--{name.replace('_', '-')} {getattr(self, name)}" for name in changed]


def _is_at_least(value: Any, kind: Any, least: int) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and value >= least
