"""Finding a problem by name or path, and describing it as text. Nothing here imports torch."""

import difflib
import os
from pathlib import Path

from problems.folder import builtin_folders, folder_of
from problems.importers import paths, task_folder
from problems.importers.syntax import Script
from problems.spec import ProblemError, ProblemRef, ProblemSpec, Rung


def builtin_names() -> list[str]:
    """The names of the problems that ship with the package."""
    return list(builtin_folders())


def resolve(name_or_path: str) -> ProblemSpec:
    """The problem that the user means. A built-in name wins over a path spelt the same; `./NAME` is the path."""
    if name := _builtin_name(name_or_path):
        return spec_of(ProblemRef(name=name))
    path = _existing(name_or_path)
    if path is None:
        raise _unknown(name_or_path)
    return spec_of(paths.pack(path))


def spec_of(ref: ProblemRef) -> ProblemSpec:
    """The statement and starter of a problem, from its reference alone."""
    return folder_of(ref).spec() if ref.kind == "builtin" else paths.FORMATS[ref.kind].spec(ref)


def ladder(ref: ProblemRef) -> list[Rung]:
    """The shipped steps after the starter, best last. An imported problem has none."""
    return folder_of(ref).ladder() if ref.kind == "builtin" else []


def replaced_rungs(ref: ProblemRef) -> list[set[str]]:
    return folder_of(ref).replaced_rungs() if ref.kind == "builtin" else []


def expand(name_or_path: str) -> list[str]:
    """The problems in a folder of problems; for anything else, the argument itself."""
    path = None if _builtin_name(name_or_path) else _existing(name_or_path)
    if path is None or not path.is_dir() or task_folder.recognises(path):
        return [name_or_path]
    return [os.path.join(name_or_path, member.name) for member in paths.members(path)] or [name_or_path]


def export_footer(ref: ProblemRef, code: str = "") -> str:
    """Text to append to the exported kernel `code`, which gives it the interface of the problem's original."""
    if ref.kind == "builtin":
        return ""
    return paths.FORMATS[ref.kind].footer(ref, Script("the kernel", code))


def _existing(text: str) -> Path | None:
    path = os.path.expanduser(text)
    return Path(path) if os.path.exists(path) else None


def _builtin_name(text: str) -> str | None:
    wanted = text.strip().lower()
    return next((name for name, folder in builtin_folders().items() if wanted in (name, folder.path.name)), None)


def _unknown(text: str) -> ProblemError:
    close = difflib.get_close_matches(Path(text).name.lower(), builtin_names(), n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The built-in problems are {', '.join(builtin_names())}."
    return ProblemError(f"{text!r} is neither a built-in problem nor a file or folder. {hint}")
