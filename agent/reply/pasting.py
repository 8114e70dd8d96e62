"""Undoing what a chat window, a browser or a word processor does to code on its way to a file."""

import html
import re
import textwrap

from problems.parsing import parsed

_LABELS = (
    r"python3?|py|cuda|cpp|c\+\+|triton|diff|code|text|copy(?: code| to clipboard)?|copied!?|edit|run(?: code)?"
    r"|download|collapse|expand|wrap|retry|regenerate|share|content_copy|expand_less|use code with caution\.?"
    r"|复制(?:代码)?"
)
_BUTTONS = re.compile(rf"(?:(?:{_LABELS})[ \t·•]*){{1,6}}|\w+ can make mistakes\b.*", re.IGNORECASE)
_CAPTION = re.compile(  # a line number, a file's name, or a notebook's or a shell's line around the file
    r"\d{1,5}|[\w/-]+\.(?:py|cu)|%%writefile .*|[!%]pip .*|cat .*<< ?['\"]?EOF\b.*|EOF"
)
_MARKS = re.compile(r"\[cite_start\]| ?\[cite: \d+(?:, \d+)*\]|\x1b\[[\d;]*m")  # Gemini's citations; colours
_GLUED = re.compile(  # "pythonCopyEditimport torch"
    r"^(?:[Pp]ython|cuda|CUDA|cpp|[Cc]\+\+)(?:Run)?Copy(?: code)?+(?:Edit)?+(?=\S)"
    rf"|^(?i:{_LABELS}){{1,4}}(?=import \w|from [\w.]+ import |def \w+\(|@\w|[\"“”]{{3}}|#include|# )",
    re.MULTILINE,
)
_LINE_NUMBER = re.compile(r" {0,4}(\d{1,5})(?:[ \t]?[|:│])?")

_SPACES = "\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
_INVISIBLE = "\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
_DOUBLE, _SINGLE = "“”„‟«»", "‘’‚‛"
_PLAIN_SPACES = str.maketrans(dict.fromkeys(_SPACES, " ") | dict.fromkeys(_INVISIBLE, ""))
_PLAIN_QUOTES = str.maketrans(dict.fromkeys(_DOUBLE, '"') | dict.fromkeys(_SINGLE, "'"))
_PLAIN = _PLAIN_SPACES | _PLAIN_QUOTES | str.maketrans(dict.fromkeys("‐‑–−", "-") | {"—": "--", "…": "..."})
_SPACE_RUN = re.compile(rf"^[ {_SPACES}]+|[ {_SPACES}]{{2,}}", re.MULTILINE)
_STRING = "|".join(
    [rf"{mark * 3}(?:\\.|[^\\])*?{mark * 3}" for mark in "\"'"]
    + [rf"[{marks}]{{3}}(?:\\.|[^\\])*?[{marks}]{{3}}" for marks in ('"' + _DOUBLE, "'" + _SINGLE)]
    + [rf"{mark}(?:\\.|[^\\\n{mark}])*+{mark}" for mark in "\"'"]
    + [rf"[{marks}](?:\\.|[^\\\n{marks}])*+[{marks}]" for marks in ('"' + _DOUBLE, "'" + _SINGLE)]
)
_PYTHON_TOKEN = re.compile(rf"(?P<comment>#[^\n]*)|(?P<string>{_STRING})|[^\x00-\x7f]", re.DOTALL)
_CUDA_TOKEN = re.compile(rf"(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z))|(?P<string>{_STRING})|[^\x00-\x7f]", re.DOTALL)


def is_button(line: str) -> bool:
    """Whether `line` is a chat window's own text, such as `python` or `Copy code`."""
    return len(line) < 200 and bool(_BUTTONS.fullmatch(plain_spaces(line).strip()))


def plain_spaces(text: str) -> str:
    return text.translate(_PLAIN_SPACES)


def without_marks(text: str) -> str:
    return _MARKS.sub("", text)


def unglued(text: str) -> str:
    """`text` with a line break after the labels that a browser has run into a block's first line."""
    return _GLUED.sub("\\g<0>\n", text)


def without_buttons(block: str) -> str:
    """A block without the labels at its two ends, and without its line numbers."""
    lines = (unglued(block) if _GLUED.match(block) else block).removesuffix("\n").split("\n")
    is_label = [line[:1] != " " and bool(is_button(line) or _CAPTION.fullmatch(line.strip())) for line in lines]
    code = [at for at, line in enumerate(lines) if line.strip() and not is_label[at]]
    if not code or not (any(is_label) or _are_numbered(lines)):
        return block
    if any(is_label[code[-1] :]):
        lines = lines[: code[-1] + 1]
    if any(is_label[: code[0]]) and not _are_numbered(lines):
        lines = lines[code[0] :]
    return _without_numbers(block if _are_numbered(block.splitlines()) else "\n".join(lines) + "\n")


def plain_python(code: str) -> str:
    """`code` as it was written, if typography or escaping is why it does not parse."""
    if parsed(code):
        return code
    plain = _PYTHON_TOKEN.sub(_plain_token, code)
    unescaped = re.sub(r"\\([_*#\[\]<>=+-])", r"\1", plain)
    return next((each for each in (plain, html.unescape(plain), unescaped) if parsed(each)), plain)


def plain_cuda(code: str) -> str:
    return code if code.isascii() else _CUDA_TOKEN.sub(_plain_token, code)


def _plain_token(token: re.Match[str]) -> str:
    """Strings and comments keep their own typography. Their indentation is mended, as a string may hold CUDA."""
    text = token[0]
    if token["comment"] or (token["string"] and text[0] in "\"'" and text[-1] == text[0]):
        return _SPACE_RUN.sub(lambda run: plain_spaces(run[0]), text) if "\n" in text else text
    return text.translate(_PLAIN)


def _are_numbered(lines: list[str]) -> bool:
    numbers = [_LINE_NUMBER.match(line) for line in lines]
    return len(lines) > 2 and all(number and int(number[1]) == at for at, number in enumerate(numbers, 1))


def _without_numbers(code: str) -> str:
    lines = code.splitlines()
    if not _are_numbered(lines):
        return code
    return textwrap.dedent("".join(_LINE_NUMBER.sub("", line, count=1) + "\n" for line in lines))
