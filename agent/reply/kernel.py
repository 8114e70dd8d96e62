"""The kernel that a reply brings: a whole file, a file in several blocks, or edits to the one that was shown."""

import ast
from typing import NamedTuple

from agent.reply.choice import Choice, choose
from agent.reply.edits import Edit, EditError, apply_edits, are_applied, read_edits
from agent.reply.layout import Layout
from agent.reply.pasting import is_button, plain_python, plain_spaces, without_buttons
from agent.reply.pieces import C_COMMENTS, CUDA_START, binds_entry, defines_host, read_piece
from agent.reply.unfenced import unfence, untangled
from problems.parsing import parsed
from problems.spec import Source
from sandbox.job import MAX_SOURCE_BYTES

_TOO_LARGE = f"The kernel is larger than the limit of {MAX_SOURCE_BYTES:,} bytes."


class NoKernel(Exception):
    """The reply holds nothing to run. The message says why."""


class Found(NamedTuple):
    source: Source
    prose: str  # the reply without its code
    doubt: str = ""  # why this may not be the kernel that was meant


def is_bare_file(text: str, cu_entry: str) -> bool:
    """Whether `text` is a source file and nothing else."""
    if not _fits(text):
        return False
    if (tree := parsed(text)) is not None:
        values = [node.value for node in tree.body if isinstance(node, ast.Expr)]
        is_stray = any(isinstance(value, ast.Name | ast.BinOp) for value in values)  # a window's "Retry" or "2/2"
        return binds_entry(tree) and not is_stray
    code = C_COMMENTS.sub("", text).strip()
    is_code = "```" not in text and CUDA_START.match(code) and code.rpartition("\n")[2].strip()[:1] in "#}"
    is_one = code.count(f" {cu_entry}(") < 2 or not any(line.endswith(":") and " " in line for line in code.split("\n"))
    return bool(is_code and is_one and defines_host(text, cu_entry) and not any(map(is_button, code.split("\n"))))


def with_last_fence(layout: Layout, cu_entry: str) -> Layout:
    """A copy often misses the closing fence. The block counts as closed if it is a whole file, with nothing missing."""
    if layout.unclosed is None or not _fits(layout.unclosed.code):
        return layout
    piece = read_piece(without_buttons(layout.unclosed.code), cu_entry)
    is_whole = piece.has_entry and piece.parses and not (piece.is_unfinished or piece.needs)
    if not is_whole or piece.source.code.rstrip().endswith("return"):
        return layout
    return Layout(layout.prose, [*layout.blocks, layout.unclosed])


def find_kernel(layout: Layout, cu_entry: str, current: Source | None) -> Found:
    if layout.cut_off:
        raise NoKernel(f"The reply was cut off inside {layout.cut_off}, so nothing was run.")
    if not all(_fits(block.code) for block in layout.blocks):
        raise NoKernel(_TOO_LARGE)
    found = _in_blocks(layout, cu_entry, current, is_fenced=True)
    if found is None and _fits(layout.prose):
        found = _in_blocks(unfence(layout.prose, cu_entry), cu_entry, current, is_fenced=False)
    if found is None:
        raise NoKernel(_what_is_missing(layout, cu_entry))
    if not _fits(found.source.code):
        raise NoKernel(_TOO_LARGE)
    return found


def _in_blocks(layout: Layout, cu_entry: str, current: Source | None, *, is_fenced: bool) -> Found | None:
    """The whole file, with any edits that follow it; with no new file, the edits apply to `current`."""
    layout = untangled(layout, cu_entry)
    edits = {place: read_edits(block.code) for place, block in enumerate(layout.blocks, 1)}
    files = {
        place: block._replace(code=without_buttons(block.code))
        for place, block in enumerate(layout.blocks, 1)
        if not edits[place]
    }
    choice = choose(files, cu_entry, current, is_fenced=is_fenced)
    if choice and not choice.is_current:
        later = [edit for place, more in edits.items() if place > choice.last for edit in more]
        return Found(_amended(choice, later), layout.prose, choice.doubt)
    changes = [edit for more in edits.values() for edit in more] or read_edits(layout.prose)
    if not changes or current is None:
        return Found(choice.source, layout.prose, choice.doubt) if choice else None
    try:
        return Found(_edited(current, changes), layout.prose)
    except EditError as error:
        raise NoKernel(f"{error} Send the whole file in one fenced block.") from None


def _amended(choice: Choice, edits: list[Edit]) -> Source:
    """A diff under a whole file may only illustrate it."""
    try:
        return choice.source if are_applied(choice.source.code, edits) else _edited(choice.source, edits)
    except EditError:
        return choice.source


def _edited(base: Source, edits: list[Edit]) -> Source:
    try:
        code = apply_edits(base.code, edits)
    except EditError:
        code = apply_edits(base.code, [Edit(*(list(map(plain_spaces, side)) for side in edit)) for edit in edits])
    return Source(code=plain_python(code) if base.suffix == ".py" else code, suffix=base.suffix)


def _what_is_missing(layout: Layout, cu_entry: str) -> str:
    if layout.blocks:
        entry = "custom_kernel" + (f" (or {cu_entry}, in a .cu file)" if cu_entry != "custom_kernel" else "")
        return f"No code block defines {entry}. Send the whole file in one fenced block."
    return "The reply has no code block." if layout.prose.strip() else "The reply is empty."


def _fits(code: str) -> bool:
    return len(code.encode(errors="replace")) <= MAX_SOURCE_BYTES
