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
    runs = set(map(_run_name, found.values()))
    moments = {tuple(_STAGE.findall(m.string)) or m[1] for m in found.values()}
    is_one_run = len(runs) == 1 and len(moments) == len(found) > 1
    return set(found) if is_one_run else set()


def _run_name(match: re.Match[str]) -> tuple[str, ...]:
    """Return a label without what changes in a run: its stage, and later figures such as a loss."""
    before, after = match.string[: match.start(1)], match.string[match.end(1) :]
    return before, re.sub(r"[-\d.]+", "", after), *_REPEAT.findall(after)


def _matches(pattern: re.Pattern[str], labels: set[str]) -> dict[str, re.Match[str]]:
    return {label: match for label in labels if (match := pattern.search(label.lower()))}
