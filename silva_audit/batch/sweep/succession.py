"""Which of a sweep's checkpoints are stages of one training run, as far as their names tell."""

import math
import re
from collections.abc import Iterable

_STAGE = re.compile(
    r"(?<![a-z])(?:e|ep|epochs?|steps?|it|iters?|iterations?|updates?|checkpoint|ckpt|snapshot)"
    r"[-_=. ]?(\d+)"
)
# A bare number may as well be a seed, so it counts only if all are round, as 500 and 1000 are.
_BARE_NUMBER = re.compile(r"(?<![^/])(?:(?:model|net|weights)[-_]?)?(\d+)(?=\.[a-z]|/|$)")
_ROUND = 5
_REPEAT = re.compile(r"(?:seed|run|fold|trial)[-_=. ]?\d+")
# What a training script adds to the name of a checkpoint that it singles out.
_DISTINCTION = re.compile(r"[-_.]?(?<![a-z])(?:best|last|latest|final)(?![a-z])")


def stages(labels: Iterable[str]) -> set[str]:
    """Return the labels that count the epochs or steps of one run. `best.pt` is not among them.

    There are none if the labels are seeds, are unrelated, or come from several runs.
    """
    labels = set(labels)
    found = _matches(_STAGE, labels)
    if not found:
        found = _matches(_BARE_NUMBER, labels)
        if math.gcd(*(int(match[1]) for match in found.values())) % _ROUND:
            return set()
    found = _without_copies(found)
    runs, moments = set(map(_run_name, found.values())), set(map(_moment, found.values()))
    is_one_run = len(runs) == 1 and len(moments) == len(found) > 1
    return set(found) if is_one_run else set()


def _without_copies(found: dict[str, re.Match[str]]) -> dict[str, re.Match[str]]:
    """Return the matches without a name such as `epoch5_best.pt` that has no place of its own.

    It has none beside `epoch5.pt`, nor as `best_epoch5.pt`, which is sorted apart from the others.
    """
    plain = [match for match in found.values() if not _DISTINCTION.search(match.string)]
    if not plain:
        return found
    taken, start = set(map(_moment, plain)), _run_name(plain[0])[0]
    return {
        label: match
        for label, match in found.items()
        if not _DISTINCTION.search(match.string)
        or (_moment(match) not in taken and _run_name(match)[0] == start)
    }


def _moment(match: re.Match[str]) -> tuple[str, ...]:
    return tuple(_STAGE.findall(match.string)) or (match[1],)


def _run_name(match: re.Match[str]) -> tuple[str, ...]:
    """Return a label without what changes in a run: its stage, and later figures such as a loss."""
    before, after = match.string[: match.start(1)], match.string[match.end(1) :]
    return before, re.sub(r"[-\d.]+", "", _DISTINCTION.sub("", after)), *_REPEAT.findall(after)


def _matches(pattern: re.Pattern[str], labels: set[str]) -> dict[str, re.Match[str]]:
    return {label: match for label in labels if (match := pattern.search(label.lower()))}
