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
_FORMATTING = re.compile(
    r"emph|url|k|text(it|bf|tt|sc|rm|sf|backslash|ascii\w+)|math(rm|bf|cal|bb)"
)
# What `escape` writes and pylatexenc would drop, in a spelling that it keeps.
_KEPT = {_SPECIAL[char]: char for char in '<>|"^'} | {_SPECIAL[char]: "\\" + char for char in "{}"}
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)")
_LONG_WORD = re.compile(r"\S{20,}")


def escape(text: str) -> str:
    """ASCII LaTeX that prints `text`. What pdfLaTeX has no glyph for prints as [U+4E2D]."""
    text = unicodedata.normalize("NFC", text)
    # A path, a digest or a URL must be able to break.
    breaks = {
        k
        for word in _LONG_WORD.finditer(text)
        for k in range(word.start(), word.end() - 1)
        if text[k] in "._/,(" or (k - word.start()) % 16 == 15
    }
    pieces = (_glyph(char) + r"\allowbreak{}" * (k in breaks) for k, char in enumerate(text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(pieces))


def plain(latex: str) -> str:
    """A BibTeX field as text. Accents, symbols and fonts are read; other commands stay as typed."""
    from pylatexenc.latex2text import LatexNodes2Text

    def disarm(found: re.Match[str]) -> str:
        name = found[1]
        if not name or _SYMBOL.fullmatch(name) or _FORMATTING.fullmatch(name):
            return "\\" + found[0] if found[0] in "%&" else found[0]
        return r"\textbackslash{}" + name + (rf"\{{{found[3]}\}}" if found[2] else "{}")

    for written, kept in _KEPT.items():
        latex = latex.replace(written, kept)
    disarmed = re.sub(r"\\([a-zA-Z]+)(\{([^{}\\%&]*)\})?|\\.|[%&]", disarm, latex)
    return " ".join(LatexNodes2Text(math_mode="text").latex_to_text(disarmed).split())


@cache
def _glyph(char: str) -> str:
    if char.isascii() or char in _SPECIAL:
        return _SPECIAL.get(char, char)
    from pylatexenc.latexencode import unicode_to_latex

    latex: str = unicode_to_latex(char, unknown_char_warning=False)
    commands = _COMMAND.findall(latex)
    if latex.isascii() and commands and all(map(_SYMBOL.fullmatch, commands)):
        # The library leaves these two bare, though they exist only in mathematics.
        return (
            rf"{{\ensuremath{latex}}}"
            if commands[0] in ("Upsilon", "varepsilon")
            else "{" + latex + "}"
        )
    return f"{{[}}U+{ord(char):04X}{{]}}"
