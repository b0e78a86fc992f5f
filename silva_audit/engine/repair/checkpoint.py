"""How far the fine-tuning has come, kept in a file so that an interrupted repair can go on."""

import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import AuditError, describe
from ...render.atomic import write_atomically
from .steering import Steering


@dataclass(frozen=True)
class Checkpoint:
    """The state of the rounds. It is replaced whole, so that no interruption finds it half made.

    Attributes:
        digest: stands for the model and the training samples that this belongs to.
        rounds: the rounds that are done.
        steering, points, weights: how the next round starts, the points that it tunes, and their
            parameters by name.
        unfinished: what `Round.saved` has kept of that round, if it has begun.
        best_weights, best_rank: those after the best round so far, and its `Check.rank`.
        is_finished: whether the last round left nothing to improve.
    """

    digest: str
    rounds: int = 0
    steering: Steering = field(default_factory=Steering)
    points: tuple[str, ...] = ()
    weights: dict[str, Tensor] = field(default_factory=dict)
    unfinished: dict[str, Any] | None = None
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_rank: tuple[float, ...] | None = None
    is_finished: bool = False

    @classmethod
    def load(cls, path: Path | None, digest: str) -> "Checkpoint":
        """Return what a file holds for this `digest`, or else the state before the first round."""
        if path is None or not path.exists():
            return cls(digest)
        try:
            saved = torch.load(path, "cpu", weights_only=True)
            if saved["digest"] != digest:
                return cls(digest)
            return cls(**saved | {"steering": Steering(**saved["steering"])})
        except Exception as error:
            raise AuditError(
                f"{path} is not the checkpoint of a repair ({describe(error)}); delete it, or "
                "name another file"
            ) from None

    def save(self, path: Path | None) -> None:
        """Write this to a file, if there is one."""
        if path is not None:
            content = io.BytesIO()
            torch.save(vars(self) | {"steering": asdict(self.steering)}, content)
            write_atomically({path: content.getvalue()})
