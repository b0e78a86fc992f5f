"""Between plain text and LaTeX, in such a way that users' text never runs as a command."""

import re
import unicodedata
from functools import cache

_SPECIAL = {
    **{char: "\\" + char for char in "#$%&_"},
    # After \\ or \item these would start an argument.
    **{char: "{" + char + "}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "{": r"\textbraceleft{}",
    "}": r"\textbraceright{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"{\char34}",
    # The text font's sign is a bitmap on some systems, which publishers refuse.
    "±": r"\ensuremath{\pm}",
}
# Symbols that the LaTeX kernel has in every font encoding.
_SYMBOL = re.compile(
    r"""['`^"~=.uvHcdbrijloLO]|ss|ae|AE|oe|OE|aa|AA|ensuremath
    |alpha|beta|[gG]amma|[dD]elta|(var)?epsilon|zeta|eta|[tT]heta|iota|kappa|[lL]ambda|mu|nu|[xX]i
    |[pP]i|rho|[sS]igma|tau|[uU]psilon|(varp|p|P)hi|chi|[pP]si|[oO]mega
    |pm|times|cdot|leq?|geq?|neq|approx|sim|infty|in|to|rightarrow|leftarrow|partial|nabla|ell
    |text(e[nm]dash|quote(dbl)?(left|right)|ellipsis|degree|times|mu|bullet|periodcentered
    |rightarrow|copyright|registered|trademark|section|dagger|euro|sterling)""",
    re.VERBOSE,
)
# Commands that only change how their text looks, and which `plain` may therefore read.
_FORMATTING = re.compile(
    r"emph|url|k|text(it|bf|tt|sc|rm|sf|backslash|ascii\w+)|math(rm|bf|cal|bb)"
)
# What `escape` writes and pylatexenc would drop, in a spelling that it keeps.
_KEPT = {_SPECIAL[char]: char for char in '<>|"^'} | {_SPECIAL[char]: "\\" + char for char in "{}"}
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)")
_COMMAND_OR_SPECIAL = re.compile(
    r"""\\(?P<name>[a-zA-Z]+)(?:\{(?P<argument>[^{}\\%&]*)\})?  # a command and a plain argument
    |\\.  # an accent or an escaped character
    |[%&]  # unescaped, these would start a comment or a table's cell""",
    re.VERBOSE,
)
_LIGATURE = re.compile(r"([-',])(?=\1)")  # TeX prints each of -- '' and ,, as one sign.
_LONG_WORD = re.compile(r"\S{20,}")
_UNBROKEN = re.compile(r"-*[^-._/,(]{0,16}[-._/,(]|.{1,16}")
_QUOTE = re.compile(r"(?<!\\)'")  # After a backslash it is an accent.


def escape(text: str) -> str:
    """Return ASCII LaTeX that prints `text`. What pdfLaTeX has no glyph for prints as [U+4E2D]."""
    text = unicodedata.normalize("NFC", text)
    pieces = [_glyph(char) for char in text]
    # A path, a digest or a URL must be able to break.
    for word in _LONG_WORD.finditer(text):
        for part in _UNBROKEN.finditer(text, word.start(), word.end()):
            if part.end() < word.end():
                pieces[part.end() - 1] += r"\allowbreak{}"
    return _LIGATURE.sub(r"\1{}", "".join(pieces))


def typewriter(escaped: str) -> str:
    """Return the result of `escape` as code that can be copied from the PDF into a shell.

    By default, TeX draws an underscore as a rule, which is no character, and curls a quote.
    """
    straight = _QUOTE.sub(r"\\textquotesingle{}", escaped.replace(r"\_", r"{\char95}"))
    return rf"\texttt{{{straight}}}"


def plain(latex: str) -> str:
    """Return a BibTeX field as text. Accents, symbols and fonts are read; the rest is as typed."""
    from pylatexenc.latex2text import LatexNodes2Text

    for written, kept in _KEPT.items():
        latex = latex.replace(written, kept)
    disarmed = _COMMAND_OR_SPECIAL.sub(_disarmed, latex)
    return " ".join(LatexNodes2Text(math_mode="text").latex_to_text(disarmed).split())


def _disarmed(match: re.Match[str]) -> str:
    """Return a known command as it is, and anything else as LaTeX that prints it as typed."""
    typed, name, argument = match[0], match["name"], match["argument"]
    if typed in ("%", "&"):
        return "\\" + typed
    if not name or _SYMBOL.fullmatch(name) or _FORMATTING.fullmatch(name):
        return typed
    ending = "{}" if argument is None else rf"\{{{argument}\}}"
    return r"\textbackslash{}" + name + ending


@cache
def _glyph(char: str) -> str:
    """Return LaTeX that prints one character with no further package, or else its code point."""
    if char.isascii() or char in _SPECIAL:
        return _SPECIAL.get(char, char)
    from pylatexenc.latexencode import unicode_to_latex

    latex: str = unicode_to_latex(char, unknown_char_warning=False)
    commands = _COMMAND.findall(latex)
    if latex.isascii() and commands and all(map(_SYMBOL.fullmatch, commands)):
        # The library leaves these two bare, though they exist only in mathematics.
        if commands[0] in ("Upsilon", "varepsilon"):
            return rf"{{\ensuremath{latex}}}"
        return "{" + latex + "}"
    return f"{{[}}U+{ord(char):04X}{{]}}"
