"""The report as text: one screen for the command, and in full for a failing test."""

from __future__ import annotations

import math
import re
import textwrap
from typing import TYPE_CHECKING, NamedTuple

from ..report.document import ReportData
from ..report.wording import clean, count, listed, percent, sentence
from .answers import answers, depth_notes
from .checks import Check, Outcome
from .digest import Digest
from .loop_view import LoopView
from .outline import Outline
from .remedies import Remedies
from .spreads import spread_rows

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# What the summary shows at most, so that it fits one screen.
_SCREEN_LINES, _SCREEN_COLUMNS = 28, 100
_MOST_POINTS, _MOST_ADVICE = 4, 2
_ANSWER_LINES = 4
_MOST_SPREADS = 2  # With more points than this, only the worst one has its median shown.
_MOST_WAIVERS, _MOST_WAIVERS_ALONE = 2, 8  # Beside problems, and without any.

_STYLES: dict[Outcome, str] = {
    "fail": "bold red",
    "inconclusive": "bold magenta",
    "warn": "bold yellow",
    "waived": "bold cyan",
    "pass": "bold green",
    "skipped": "dim",
}
# GitHub's runner obeys "::command" at the start of a log line, and "##[command]" anywhere.
_RUNNER_COMMAND = re.compile(r"(?<=:)(?=:[\w-]+(?:::| \w+=))|(?<=##)(?=\[)|(?<=(?<!\w):)(?=:)")


def plain_text(report: ReportData) -> str:
    """Return the verdict, each point, and every problem and waiver, with nothing cut for space."""
    outline = Outline(report)
    head = [f"{outline.verdict.upper()}: {outline.name}. {outline.headline}", outline.synthetic]
    lines = [log_safe(line) for line in head + outline.metrics if line]
    lines += [line for digest in outline.points for line in _point_lines(digest)]
    for loop in outline.changing:
        lines.append(log_safe(f"- the loop at {loop.name}"))
        lines += [line for answer in answers(loop) for line in _indented(answer.text)]
    blocks = [lines]
    for check in outline.problems + outline.waived:
        whole = check.text
        if check.outcome != "waived":
            whole = f"{sentence(check.finding.message)} {outline.remedies.fix(check)}"
        blocks.append([log_safe(f"{check.label.upper()} {check.title}"), *_indented(whole)])
    for digest in outline.points:
        if advice := digest.advice:
            head = [log_safe(_advice_heading(digest)), *_edit_lines(digest)]
            blocks.append(head + _indented(f"{advice.cause} {advice.effect}"))
        elif no_advice := outline.remedies.no_advice(digest):
            blocks.append([log_safe(f"At {digest.place}: {no_advice}")])
    return "\n\n".join("\n".join(block) for block in [*blocks, [outline.tally]])


def _point_lines(digest: Digest) -> list[str]:
    """Return a point's worst figures, and under them its depth and its distributions."""
    worst = (
        f"- {digest.name}: residual {digest.residual}, damped radius {digest.radius} "
        f"({digest.solver}, {digest.iterations} iterations)"
    )
    details = [answer.text for answer in answers(digest)] + depth_notes(digest)
    details.append(digest.convergence)
    if rows := spread_rows(digest):
        figures = "; ".join(f"{row.name} {row.median} / {row.p95} / {row.worst}" for row in rows)
        details.append(f"Median / 95th percentile / worst: {figures}.")
    return [log_safe(worst), *(line for detail in details for line in _indented(detail))]


def _indented(text: str) -> list[str]:
    lines = textwrap.wrap(log_safe(text), 94, break_long_words=False, break_on_hyphens=False)
    return [f"  {line}" for line in lines]


def print_summary(report: ReportData, console: Console) -> None:
    """Print one screen, however many points and findings there are. It says what it left out."""
    outline, screen = Outline(report), _Screen(console)
    head = screen.wrap(f"{clean(outline.name, 60)}: {outline.headline}", 2, outline.verdict)
    head += screen.wrap(sentence(outline.subject), 1, style="dim")
    head += screen.wrap(outline.synthetic, 2, style="yellow")
    metric = screen.wrap(outline.metrics[0], 2) if outline.metrics else []
    tail = _advice(outline, screen) + _waivers(outline, screen)
    tail += [screen.blank, *screen.wrap(outline.tally, 2, style="dim")]
    room = _SCREEN_LINES - sum(map(screen.height, head + metric + tail))
    figures = _figures(outline, screen, room - _room_for_first_problem(outline, screen))
    head, room = head + figures + metric, room - sum(map(screen.height, figures))
    body = _problems(outline, screen, room)
    # Any other model's depth, and a cheaper way to stop, get the room that the problems leave.
    for loop in (outline.looped or outline.worst_points)[:1]:
        notes = [line for note in depth_notes(loop) for line in screen.wrap(note)]
        extras = [notes] if outline.looped else [_answers(outline, loop, screen), notes]
        for extra in extras:
            if len(body) + len(extra) <= room:
                head, room = head + extra, room - len(extra)
    for line in head + body + tail:
        console.print(line, soft_wrap=True)


class _Screen:
    """Makes lines that fit a console and hold no markup."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.width = min(console.width, _SCREEN_COLUMNS)
        self.blank = self.text("")

    def text(self, text: str, style: str = "") -> Text:
        """Return `text` in a rich `style`, with escapes for what the console cannot encode."""
        from rich.text import Text

        encoding = self.console.encoding
        shown = text.replace("±", "+-").encode(encoding, "backslashreplace").decode(encoding)
        return Text(shown, style)

    def height(self, line: Text) -> int:
        """Return how many of the console's rows a line takes."""
        return math.ceil(max(line.cell_len, 1) / self.console.width)

    def wrap(
        self,
        text: str,
        most: int = _SCREEN_LINES,
        outcome: Outcome | None = None,
        *,
        style: str = "",
        indent: int = 0,
    ) -> list[Text]:
        """Return `text` as at most `most` lines. An `outcome` is put in front, in its colour."""
        if not text:
            return []
        label = f"{outcome.upper()} " if outcome else ""
        whole = self.text(label + log_safe(text), style)
        if outcome:
            whole.stylize(_STYLES[outcome], 0, len(label))
        width = max(self.width - indent, 10)
        lines = list(whole.wrap(self.console, width))
        for line in lines:
            line.rstrip()
        if len(lines) > most:
            lines[most - 1] = lines[most - 1].wrap(self.console, width - 4)[0]
            lines[most - 1].rstrip()
            lines[most - 1].append(" ...")
        return [self.text(" " * indent) + line for line in lines[:most]]


def _figures(outline: Outline, screen: _Screen, room: int) -> list[Text]:
    """Return a looped model's answers and the table, with less detail if `room` is short."""
    for is_brief, has_spreads in ((False, True), (True, True), (True, False)):
        lines = _table(outline, screen, has_spreads=has_spreads)
        if outline.looped:
            lines = _answers(outline, outline.looped[0], screen, is_brief=is_brief) + lines
        if sum(map(screen.height, lines)) <= room:
            break
    return lines


def _answers(
    outline: Outline, loop: LoopView, screen: _Screen, *, is_brief: bool = False
) -> list[Text]:
    """Return the three questions about a loop's depth. Brief answers come without evidence."""
    lines = []
    for answer in answers(loop):
        brief = f"{answer.question} {sentence(answer.short)}"
        first, *rest = screen.wrap(brief if is_brief else answer.text, _ANSWER_LINES)
        first.stylize("bold", 0, len(brief))
        lines += [first, *rest]
    if lines and outline.has_several_loops:
        lines = screen.wrap(f"At {loop.place}:", 1, style="dim") + lines
    return [screen.blank, *lines] if lines and not is_brief else lines


def _table(outline: Outline, screen: _Screen, *, has_spreads: bool) -> list[Text]:
    """Return a table of the worst points in solve order, with the worst sample's figures.

    The spreads are two more rows under a point: 95th percentiles, medians and how many converged.
    """
    if not outline.points:
        return []
    worst = outline.worst_points[:_MOST_POINTS]
    shown = [digest for digest in outline.points if digest in worst]
    detailed = worst if len(worst) <= _MOST_SPREADS else worst[:1]
    detailed = [digest for digest in detailed if len(digest.ranked("residual")) > 1]
    rows = [["point", "solver", "steps", "", "residual", "damped radius", ""]]
    for digest in shown:
        name, solver = digest.name, digest.point.solver.name
        steps = digest.iterations.replace(" of ", "/")
        # A remark in brackets, such as "(of 12 measured)", has no room here.
        residual, radius = (figure.split(" (")[0] for figure in (digest.residual, digest.radius))
        rows.append(
            [name, solver, steps, "worst" if detailed else "", residual, radius, digest.label]
        )
    cells = [[screen.text(log_safe(cell)) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    if detailed:
        widths[3] = len("median")
    # The names get what the other columns and the six gaps of two leave.
    widths[0] = max(min(widths[0], screen.width - sum(widths[1:]) - 12), 8)
    lines = [screen.blank, _row(cells[0], widths, screen, "dim")]
    for digest, row in zip(shown, cells[1:], strict=True):
        row[-1].stylize(_STYLES[digest.outcome])
        if row[0].cell_len > widths[0]:
            # Module paths differ at their ends.
            row[0] = screen.text("..." + row[0].plain[3 - widths[0] :])
        lines.append(_row(row, widths, screen))
        if has_spreads and digest in detailed:
            lines += _spread_lines(digest, widths, screen)
    if more := len(outline.points) - len(shown):
        lines += screen.wrap(f"and {count(more, 'more point')}, none worse", 1, style="dim")
    return lines


def _spread_lines(digest: Digest, widths: list[int], screen: _Screen) -> list[Text]:
    """Return the two rows under a point. The first cell of each spans three columns."""
    residuals, radii = (digest.spread_texts(field) for field in ("residual", "damped_radius"))
    rows = (
        [f"  {percent(digest.converged)} converged", "95th", residuals[1], radii[1]],
        ["", "median", residuals[0], radii[0]],
    )
    spanned = [sum(widths[:3]) + 4, *widths[3:6]]
    return [_row(list(map(screen.text, row)), spanned, screen, "dim") for row in rows]


def _row(cells: list[Text], widths: list[int], screen: _Screen, style: str = "") -> Text:
    """Return the cells side by side. A column of no width is left out."""
    for cell, width in zip(cells, widths, strict=True):
        cell.pad_right(max(width - cell.cell_len, 0))
    line = screen.text("  ", style).join(c for c, width in zip(cells, widths, strict=True) if width)
    line.rstrip()
    return line


class _Problem(NamedTuple):
    """One rule's worst finding."""

    rule: str
    title: list[Text]
    message: str
    fix: str

    def lines(self, screen: _Screen, room: int = 2 * _SCREEN_LINES) -> list[Text]:
        """Return it after a blank line. If `room` is short, the longer of its texts is cut."""
        space = room - 1 - len(self.title)
        fix_height = len(screen.wrap(self.fix, indent=2))
        message = screen.wrap(self.message, max(space - fix_height, space // 2, 1), indent=2)
        fix = screen.wrap(self.fix, max(space - len(message), 1), indent=2)
        return [screen.blank, *self.title, *message, *fix]


def _by_rule(outline: Outline, screen: _Screen) -> list[_Problem]:
    """Return each rule's worst finding, worst first."""
    by_rule: dict[str, list[Check]] = {}
    for check in outline.problems:
        by_rule.setdefault(check.finding.rule, []).append(check)
    remedies = Remedies([checks[0] for checks in by_rule.values()], outline.points)
    problems = []
    for rule, (check, *others) in by_rule.items():
        also = f" (and {len(others)} more like it)" if others else ""
        title = screen.wrap(check.title + also, 1, check.outcome)
        problems.append(_Problem(rule, title, check.finding.message, remedies.fix(check)))
    return problems


def _room_for_first_problem(outline: Outline, screen: _Screen) -> int:
    """Return the lines that the worst problem takes uncut, with one that names any others."""
    problems = _by_rule(outline, screen)
    return len(problems[0].lines(screen)) + min(len(problems) - 1, 1) if problems else 0


def _problems(outline: Outline, screen: _Screen, room: int) -> list[Text]:
    """Return the worst problem, and as many others as fit whole in `room` lines."""
    problems = _by_rule(outline, screen)
    lines: list[Text] = []
    for k, problem in enumerate(problems):
        kept_for_rest = 0 if problem is problems[-1] else 1
        if k == 0:
            lines = problem.lines(screen, room - kept_for_rest)
        elif len(lines) + len(problem.lines(screen)) + kept_for_rest <= room:
            lines += problem.lines(screen)
        else:
            if room - len(lines) > 1:
                lines.append(screen.blank)
            rest = listed((each.rule for each in problems[k:]), 3)
            return lines + screen.wrap(f"Also, in the report: {rest}", 1)
    return lines


def _advice(outline: Outline, screen: _Screen) -> list[Text]:
    """Return the advice for the worst points, and if there is only one, what it did."""
    advised = [(d, d.advice) for d in outline.worst_points if d.advice]
    lines = []
    for digest, advice in advised[:_MOST_ADVICE]:
        lines += screen.wrap(_advice_heading(digest), 1)
        # Beside other advice there is no room for an import.
        edit = _edit_lines(digest) if len(advised) == 1 else _edit_lines(digest)[-1:]
        lines += [screen.text(line, "bold") for line in edit]
        if len(advised) == 1 and advice.calls is not None:
            lines += screen.wrap(f"{advice.cause} {advice.effect}", 4, indent=2)
    if len(advised) > _MOST_ADVICE:
        more = count(len(advised) - _MOST_ADVICE, "more point")
        lines += screen.wrap(f"The report has advice for {more}.", 1, style="dim")
    return [screen.blank, *lines] if lines else []


def _waivers(outline: Outline, screen: _Screen) -> list[Text]:
    """Return the first waivers with their reasons, and count the rest."""
    waivers = list(dict.fromkeys(f"{c.finding.rule}: {c.finding.waiver}" for c in outline.waived))
    height = 2 if len(waivers) == 1 or not outline.problems else 1
    most = _MOST_WAIVERS if outline.problems else _MOST_WAIVERS_ALONE
    lines = [line for waiver in waivers[:most] for line in screen.wrap(waiver, height, "waived")]
    if len(waivers) > most:
        more = count(len(waivers) - most, "more waiver")
        lines += screen.wrap(f"The report has {more}.", 1, style="dim")
    return [screen.blank, *lines] if lines else []


def _advice_heading(digest: Digest) -> str:
    is_whole = digest.advice is not None and not digest.advice.missed
    return f"Advised change at {digest.place}, verified{' on every sample' if is_whole else ''}:"


def _edit_lines(digest: Digest) -> list[str]:
    """Return what the advice says to do. It is never wrapped, so that its code can be pasted."""
    words, code = digest.advised_edit
    return [f"  {log_safe(line)}" for line in code or [words]]


def log_safe(text: str) -> str:
    """Return one printable line that neither a terminal nor GitHub's runner takes as a command."""
    return _RUNNER_COMMAND.sub(" ", clean(text))
