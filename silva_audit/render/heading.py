"""The title and the label under which an appendix or a table goes into a paper."""

import hashlib
import re
from dataclasses import dataclass

from ..errors import AuditError

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_LONGEST_NAME = 24


@dataclass(frozen=True)
class Heading:
    """What the user chose, with `None` for the default.

    Attributes:
        title: Plain text, which is printed as it is typed.
        label: What follows `sec:`, `tab:` or `fig:` in the LaTeX labels.
    """

    title: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.title is not None and not str(self.title).strip():
            raise AuditError("the title is empty; give some text, or leave it out")
        if self.label is not None and not _LABEL.fullmatch(str(self.label)):
            raise AuditError(
                f"the label {self.label!r} may hold only letters, digits, '-', '_' and '.'; "
                "prefixes such as 'tab:' are added for you"
            )

    @property
    def is_set(self) -> bool:
        """Whether the user chose either."""
        return self.title is not None or self.label is not None

    def require_latex(self, writes_latex: bool, remedy: str) -> None:
        """Raise `AuditError`, with the `remedy`, if a choice would go unused."""
        if self.is_set and not writes_latex:
            raise AuditError(f"a title and a label are for the LaTeX appendix; {remedy}")

    def label_for(self, name: str, content: object) -> str:
        """Return the chosen label, or else the `name` with a digest of the `content`'s `repr`."""
        if self.label is not None:
            return self.label
        words = re.findall("[a-z0-9]+", name.lower()[:_LONGEST_NAME])
        digest = hashlib.sha256(ascii((self.title, content)).encode()).hexdigest()[:8]
        return "-".join([*words, digest])
