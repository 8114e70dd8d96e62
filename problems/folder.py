"""The files of a built-in problem's folder. Nothing here imports torch."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from problems.joining import joined
from problems.spec import ProblemError, ProblemRef, ProblemSpec, Rung, Source


class Peer(BaseModel):
    """A library route. Its name depends on the device, and it is left out on a device where it has none."""

    model_config = ConfigDict(extra="forbid")

    file: str
    cuda: str | None = None
    cpu: str | None = None


class CourseVersion(BaseModel):
    """The version of the course's problem that a built-in one follows."""

    dtype: str
    digest: str  # of its reference.py, by `problems.importers.course.digest`
    case: dict[str, int]  # the timed one


class Manifest(BaseModel):
    """The contents of `problem.toml`."""

    model_config = ConfigDict(extra="forbid")

    name: str
    summary: str
    starter_structure: str
    leaderboard: str | None = None
    cu_entry: str = "custom_kernel"
    cpu_baseline: str = "baseline.py"  # another file where the baseline needs a GPU
    peer: list[Peer] = []
    course: CourseVersion | None = None


@dataclass(frozen=True)
class Folder:
    """One built-in problem on disk."""

    path: Path
    manifest: Manifest

    def text(self, name: str) -> str:
        return (self.path / name).read_text(encoding="utf-8")

    def source(self, name: str) -> Source:
        code = joined(self.text(name), self.path / name)
        return Source(code=code, suffix=".cu" if name.endswith(".cu") else ".py")

    def spec(self) -> ProblemSpec:
        return ProblemSpec(
            ref=ProblemRef(name=self.manifest.name),
            summary=self.manifest.summary,
            statement=self.text("statement.md"),
            starter=self.source("kernels/00_starter.py"),
            starter_structure=self.manifest.starter_structure,
            leaderboard=self.manifest.leaderboard,
            cu_entry=self.manifest.cu_entry,
        )

    def ladder(self) -> list[Rung]:
        if not (self.path / "kernels/ladder.toml").exists():
            return []
        steps = tomllib.loads(self.text("kernels/ladder.toml")).get("step", [])
        return [
            Rung(**{"name": Path(step["file"]).stem, "source": self.source(f"kernels/{step['file']}"), **step})
            for step in steps
        ]

    def replaced_rungs(self) -> list[set[str]]:
        """The kernels that earlier releases shipped, each as the hashes of its lines."""
        if not (self.path / "kernels/replaced.txt").exists():
            return []
        return [set(line.split()) for line in self.text("kernels/replaced.txt").splitlines()]


@cache
def builtin_folders() -> dict[str, Folder]:
    """Every folder beside this file that has a `problem.toml`, by the problem's name."""
    folders = [
        Folder(path.parent, Manifest(**tomllib.loads(path.read_text(encoding="utf-8"))))
        for path in Path(__file__).parent.glob("*/problem.toml")
    ]
    return {folder.manifest.name: folder for folder in sorted(folders, key=lambda folder: folder.manifest.name)}


def folder_of(ref: ProblemRef) -> Folder:
    folders = builtin_folders()
    if ref.name not in folders:
        raise ProblemError(f"this version has no built-in problem {ref.name!r}: it has {', '.join(folders)}")
    return folders[ref.name]
