"""Finding the blocks in a reply that was copied from a rendered page, which keeps the text and loses the fences."""

import ast
import re

from agent.reply.edits import read_edits
from agent.reply.fields import is_label
from agent.reply.layout import BREAK, Block, Layout, lead_of
from agent.reply.pasting import is_button, plain_python, plain_spaces, unglued, without_buttons
from agent.reply.pieces import C_COMMENTS, CUDA_START, PYTHON_ENTRY, defines_host, read_piece
from problems.parsing import parsed

_MOST_LINES = 20_000
_SENTENCE = re.compile(r"[A-Z][a-z]*[ ,][^=]*[.:!?]\s*")
_DEFINITION = re.compile(r"import [\w.]+(?: as \w+)?\s*(?:[,;#]|$)|from [\w.]+ import |def \w+ ?\(|class \w+[:(]|@\w")
_CLAUSE = re.compile(r"(?:if|elif|else|for|while|with|try|except|finally)\b.*[:(]\s*(?:#.*)?$")
_OPENS_STATEMENT = re.compile(r"(?:[\w.]+(?:: ?[\w.\[\], |]+)? ?[+|]?= ?|[\w.]+\(|assert ).*[(\[{,\\]\s*(?:#.*)?$")
_OPENS_STRING = re.compile(r"(?:[\w.]+(?:: ?\w+)? ?\+?= ?)?(?:[\w.]+\()?[rRfF]{0,2}(?:[\"“”]{3}|['‘’]{3})")
_TRIPLE_QUOTE = re.compile(r"[\"“”]{3}|['‘’]{3}")
_INDENTED_ENTRY = re.compile(r"^([ \t]+)def custom_kernel\(", re.MULTILINE)
_C_LINE = re.compile(r"\s|$|//|/\*|[#{}]|template\b|__\w+|.*[;{},(\\]\s*(?://.*)?$|[\w:<>*& ]+\(.*\)\s*$")


def untangled(layout: Layout, cu_entry: str) -> Layout:
    """`layout` with each block split that holds words beside its code, or one file after another."""
    prose, blocks = layout.prose, []
    for block in layout.blocks:
        inner = [block]
        if PYTHON_ENTRY.search(block.code) and not read_edits(block.code):
            if not parsed(plain_python(without_buttons(block.code))):
                apart = unfence(block.code, cu_entry)
                words = [line for line in apart.prose.replace(BREAK, "").split("\n") if line.strip()]
                if words and all(is_button(line) or is_label(line) or _SENTENCE.fullmatch(line) for line in words):
                    prose, inner = prose + BREAK + apart.prose, apart.blocks
            inner = [file for each in inner for file in _files(each)]
        blocks += [each._replace(lead=each.lead or block.lead) for each in inner[:1]] + inner[1:]
    return Layout(prose, blocks)


def _files(block: Block) -> list[Block]:
    """A block that defines the entry point twice, with imports in between, is two files."""
    tree = parsed(block.code) if block.code.count("\ndef custom_kernel") == 2 else None
    body = tree.body if tree else []
    entries = [at for at, node in enumerate(body) if isinstance(node, ast.FunctionDef) and node.name == "custom_kernel"]
    between = body[entries[0] : entries[1]] if len(entries) == 2 else []
    if not any(isinstance(node, ast.Import | ast.ImportFrom) for node in between):
        return [block]
    opens = next(at for at, node in enumerate(between) if isinstance(node, ast.Import | ast.ImportFrom | ast.Expr))
    lines, end = block.code.split("\n"), between[opens - 1].end_lineno
    return [block._replace(code="\n".join(lines[:end]) + "\n"), Block("", "\n".join(lines[end:]).lstrip("\n"))]


def unfence(prose: str, cu_entry: str) -> Layout:
    """`prose` as prose and blocks."""
    if prose.count("\n") > _MOST_LINES:
        return Layout(prose)
    text = unglued(prose)
    if not PYTHON_ENTRY.search(plain_spaces(text)) and (indented := _INDENTED_ENTRY.search(text)):
        text = re.sub(f"^{indented[1]}", "", text, flags=re.MULTILINE)
    is_python = bool(PYTHON_ENTRY.search(plain_spaces(text)))
    if not is_python and not defines_host(plain_spaces(text), cu_entry):
        return Layout(prose)
    lines = text.split("\n")
    spaced = [plain_spaces(line) for line in lines]
    kept: list[str] = []
    blocks: list[Block] = []
    at = 0
    while at < len(lines):
        end = (_python_end if is_python else _cuda_end)(spaced, at)
        if end == at:
            kept.append(lines[at])
        else:
            code = _without_formulas(lines[at:end], cu_entry) if is_python else lines[at:end]
            blocks.append(Block("", "\n".join(code).strip("\n") + "\n", lead_of(kept)))
            is_file = not is_python or any(map(_DEFINITION.match, spaced[at:end]))
            kept += [BREAK] if is_file else lines[at:end]  # a lone statement may be part of a field
        at = max(end, at + 1)
    return Layout("\n".join(kept), blocks)


def _python_end(lines: list[str], start: int) -> int:
    """The line after the Python that begins at `start`; `start` itself if none does."""
    at = start
    while at < min(len(lines) - 1, start + 40) and re.match("#(?!#)", lines[at]) and not is_label(lines[at]):
        at += 1  # comments right above the code belong to it
    if not _is_statement(lines[at]):
        return start
    end, in_string, has_entry = at, "", False
    for number in range(at, len(lines)):
        line = lines[number]
        if not in_string and _heads_another_file(lines, number, after_entry=has_entry):
            break
        has_entry |= bool(PYTHON_ENTRY.match(line))
        if not in_string and (not line.strip() or line.startswith("#")):
            continue
        goes_on = in_string or line[0] in " \t)]}" or lines[number - 1].endswith((",", "(", "[", "{", "\\"))
        if not (goes_on or _is_statement(line)):
            break
        for quote in _TRIPLE_QUOTE.findall(line):
            kind = '"' if quote[0] in '"“”' else "'"
            in_string = "" if in_string == kind else in_string or kind
        end = number + 1
    return end


def _heads_another_file(lines: list[str], at: int, *, after_entry: bool) -> bool:
    """A Markdown heading reads as a comment. It ends the code above it if a file's first line comes next."""
    if not re.match("#{2,6} ", lines[at]):
        return False
    first = next((line for line in lines[at + 1 : at + 4] if line.strip()), "")
    return bool(_TRIPLE_QUOTE.match(first)) or (after_entry and first.startswith(("import ", "from ")))


def _is_statement(line: str) -> bool:
    """`LABEL: word` and `Retry` parse as Python too, but do nothing."""
    if not line[:1].strip() or len(line) > 5000:
        return False
    if any(pattern.match(line) for pattern in (_DEFINITION, _CLAUSE, _OPENS_STRING)):
        return True
    if is_label(line) and not re.match(r"\w+: [\w.]+ = ", line):
        return False
    if _OPENS_STATEMENT.match(line):
        return True
    tree = parsed(plain_python(line))
    match tree.body if tree else []:
        case [] | [ast.AnnAssign(value=None)]:
            return False
        case [ast.Expr(value)]:
            is_gap = isinstance(value, ast.Constant) and value.value is Ellipsis
            return is_gap or (isinstance(value, ast.Call) and bool(re.match(r"[\w.]+\(", line)))
    return True


def _without_formulas(lines: list[str], cu_entry: str) -> list[str]:
    """Without the lines at either end that are arithmetic in words, such as `time = bytes / rate`."""
    needs = read_piece("\n".join(lines), cu_entry).needs

    def is_formula(line: str) -> bool:
        words = re.fullmatch(r"\w+ = ([\w */+-]+)", line)
        return not line.strip() or bool(words and needs & set(re.findall(r"\w+", words[1])))

    code = [at for at, line in enumerate(lines) if not is_formula(line)]
    return lines[code[0] : code[-1] + 1] if code else lines


def _cuda_end(lines: list[str], start: int) -> int:
    """The line after the CUDA that begins at `start`; `start` itself if none does."""
    first = lines[start]
    if not (CUDA_START.match(first) or re.match(r"(?:[\w:<>*&]+ ){1,4}\w+\((?:[\w:]+[ <*&].*[,{)])?$", first)):
        return start
    end, depth, in_comment = start, 0, False
    for number in range(start, len(lines)):
        line = lines[number]
        if not (depth > 0 or in_comment or (_C_LINE.match(line) and not is_button(line))):
            break
        code = C_COMMENTS.sub("", "/*" * in_comment + line)
        in_comment = "*/" not in line.rpartition("/*")[2] and (in_comment or "/*" in line)
        depth += code.count("{") - code.count("}")
        if code.rstrip().endswith((";", "}")) or re.match("#[a-z]", code):
            end = number + 1
    return end
