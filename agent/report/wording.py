"""Figures, lists and quotations as they are set in a report's prose."""

import re
from collections.abc import Iterable

from agent.report.document import Span, Text
from agent.text import duration, times

_CODE = re.compile(r"`([^`\n]{1,80})`")


def time(ms: float | None) -> str:
    return micro(duration(ms))


def micro(words: str) -> str:
    """The harness's `words`, with microseconds as they are set in print."""
    return re.sub(r"(?<=\d) us\b", " µs", words)


def ratio(value: float | None) -> str:
    return "–" if value is None else times(value).replace("x", "×")


def percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.095 or share == 0 else f"{share * 100:.2g}%"


def listed(items: Iterable[object]) -> str:
    """`a, b and c`."""
    *most, last = [str(item) for item in items] or [""]
    return f"{', '.join(most)} and {last}" if most else last


def models_named(names: Iterable[str]) -> str:
    """A model on the manual route with no label is logged as `manual`."""
    return listed("a model in a chat window" if name == "manual" else name for name in names)


def steps_named(indexes: list[int]) -> str:
    """`step 3`, or `steps 1–4 and 7`."""
    runs: list[list[int]] = []
    for index in indexes:
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    names = [name for run in runs for name in ([f"{run[0]}–{run[-1]}"] if len(run) > 2 else map(str, run))]
    return ("step " if len(indexes) == 1 else "steps ") + listed(names)


def change_in_time(before: float, after: float) -> str:
    """`2.10× faster` for a large change, `3.1% less time` for a small one."""
    if max(before, after) >= 1.25 * min(before, after):
        return f"{ratio(before / after)} faster" if after < before else f"{ratio(after / before)} slower"
    return f"{percent(abs(after - before) / before)} {'less' if after < before else 'more'} time"


def sentence(words: str) -> str:
    """The harness's `words`, with a capital and a full stop. A leading name such as `torch.compile` is left alone."""
    words = words.strip()
    if re.match(r"[a-z]+[ ,:]", words):
        words = capital(words)
    return words if not words or words[-1] in ".!?…" else words + "."


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def cut(words: str, longest: int, *, keep_lines: bool = False) -> str:
    """`words` on one line, cut at a word's end with an ellipsis if they are longer than `longest`."""
    line = words if keep_lines else " ".join(words.split())
    return line if len(line) <= longest else line[:longest].rsplit(" ", 1)[0].rstrip(",;:.") + "…"


def quoted(words: str, longest: int = 2500, *, keep_lines: bool = False) -> Text:
    """Someone's own words, marked as theirs. What they put between backticks is set as code."""
    pieces = _CODE.split(f"“{cut(words, longest, keep_lines=keep_lines)}”")
    return [Span(piece, "code" if index % 2 else "quoted") for index, piece in enumerate(pieces) if piece]
