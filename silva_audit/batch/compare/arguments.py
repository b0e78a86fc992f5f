"""The words `NAME=REPORTS...` of a command line, as groups."""

from collections.abc import Sequence

from ...errors import AuditError
from .sources import Matches, Source, matches_of


def parse_groups(words: Sequence[str]) -> dict[str, list[Source]]:
    """Return each group's sources, by its name. A name may be given several times.

    A word that names no group belongs to the group before it, as when a shell has expanded
    `ours= runs/*.json`. Names and paths may both hold "=", so the disk decides where a name ends.
    """
    groups: dict[str, list[Source]] = {}
    following: Matches | None = None
    for word in words:
        if "=" in word and not _is_on_disk(word):
            name, source = _split(word)
            following = Matches([])
            groups.setdefault(name, []).extend([source, following] if source else [following])
        elif following is None:
            raise AuditError(f"{word} has no group; name one, as in baseline={word}")
        else:
            following.paths.extend(matches_of(word))
    return groups


def _split(word: str) -> tuple[str, str]:
    """Return the name and the source: at the first "=" that a path follows, or else the first."""
    splits = [(word[:k], word[k + 1 :]) for k, char in enumerate(word) if char == "="]
    return next((pair for pair in splits if not pair[1] or _is_on_disk(pair[1])), splits[0])


def _is_on_disk(text: str) -> bool:
    try:
        return bool(matches_of(text))
    except AuditError:
        return False
