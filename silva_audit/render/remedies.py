"""Remedies as a report prints them: each sentence once, however many findings give it."""

import re
from collections.abc import Sequence

from ..report.wording import listed, sentence
from .checks import Check
from .digest import Digest
from .phrases import named

# The end of a sentence, unless an odd number of backticks follows, which puts it inside code.
_SENTENCE_END = re.compile(r"(?<=[.!?]) (?=[A-Z`])(?=[^`]*(?:`[^`]*`[^`]*)*$)")


class Remedies:
    """The remedies of some checks, for a format that prints them in this order.

    Such a format prints the advice on their own, so a remedy only points to it.

    Attributes:
        groups: The checks. One whose whole remedy was given for an earlier one is in its group.
    """

    def __init__(self, checks: Sequence[Check], points: Sequence[Digest]) -> None:
        advised = {digest.name: digest.advice for digest in points}
        self._first_given_by: dict[str, Check] = {}
        self._texts: dict[int, str] = {}
        self._groups: dict[int, list[Check]] = {}
        leaders: dict[frozenset[str], Check] = {}
        for check in checks:
            remedy, where = check.finding.remedy, check.finding.point or ""
            place = named("point", where)
            if advice := advised.get(where):
                remedy = remedy.replace(advice.remedy, f"Make the change advised at {place}.")
            if advice and advice.config:  # Older reports name it in a sentence of their own.
                remedy = remedy.replace(advice.config, f"the setting advised at {place}")
            sentences = _sentences(remedy)
            covering = (leaders[given] for given in leaders if given.issuperset(sentences))
            if sentences and (leader := next(covering, None)):
                self._groups[id(leader)].append(check)
                continue
            leaders[frozenset(sentences)], self._groups[id(check)] = check, [check]
            self._texts[id(check)] = self._first_telling(check, sentences)
        self.groups = list(self._groups.values())

    def of(self, check: Check) -> str:
        """Return what is new in a check's remedy, and where the rest was given."""
        return self._texts.get(id(check), "")

    def fix(self, check: Check) -> str:
        """Return the remedy as a paragraph that names the rest of its group, or "" for those."""
        if not (remedy := self.of(check)):
            return ""
        others = listed((_name(other, check) for other in self._groups[id(check)][1:]), 3)
        return f"Fix: {sentence(remedy)}" + (
            f" This is also the fix for {others}." if others else ""
        )

    def no_advice(self, digest: Digest) -> str:
        """Return why a point has no advice, as far as no remedy has said so."""
        sentences = _sentences(digest.point.no_advice or "")
        return " ".join(each for each in sentences if each not in self._first_given_by)

    def _first_telling(self, check: Check, sentences: list[str]) -> str:
        """Return a remedy, with a reference in place of the sentences that were given before."""
        told = []
        for each in sentences:
            earlier = self._first_given_by.setdefault(each, check)
            told.append(each if earlier is check else f"As for {_name(earlier, check)}.")
        return " ".join(dict.fromkeys(told))


def _sentences(text: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(text.strip()) if each]


def _name(other: Check, check: Check) -> str:
    """Return the shortest name by which `check` can refer to another."""
    if other.finding.point != check.finding.point or other.finding.rule == check.finding.rule:
        return other.title
    return other.finding.rule
