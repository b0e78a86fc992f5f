"""Tells labels from features, by their name or by `--target`."""

from collections.abc import Sequence

from .files import FileFault, listed, quoted

_NAMES = """
    y ys label labels target targets class classes category species variety diagnosis outcome
    response digit quality groundtruth gt ytrue classid classlabel classname labelid targetid
"""
LABEL_NAMES = frozenset(_NAMES.split())


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).casefold()))


def is_label(name: object) -> bool:
    return _plain(name) in LABEL_NAMES


def targets(target: str | None, names: Sequence[str]) -> list[int]:
    """The positions among `names` that `--target` picks: by name, from 1, first, last or none."""
    if target is None or (target not in names and target.strip().lower() in ("", "none")):
        return []
    words = [target] if target in names else [word.strip() for word in target.split(",")]
    return [position for word in words for position in _positions(word, names)]


def _positions(word: str, names: Sequence[str]) -> list[int]:
    for spelling in (str, str.casefold):
        if found := [at for at, name in enumerate(names) if spelling(name) == spelling(word)]:
            return found
    number = {"first": "1", "last": "-1"}.get(word.lower(), word)
    if number.removeprefix("-").isdecimal() and 0 < abs(int(number)) <= len(names):
        return [int(number) - 1 if int(number) > 0 else len(names) + int(number)]
    if not names:
        raise FileFault("holds one array that has no columns for --target; leave --target out")
    named = f"one of {listed(names, 12)}, " if any(names) else ""
    raise FileFault(
        f"has no {quoted(word)} for --target; give {named}first, last, or a position from 1 to "
        f"{len(names)}"
    )
