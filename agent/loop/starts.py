"""The kernel that a session, or a segment of one, starts from."""

import os
import re
import zlib
from pathlib import Path
from typing import Any

from agent.errors import UserError
from agent.worklog import Hypothesis, Origin, Session, Step, read_session
from agent.worklog import events as ev
from problems import catalog
from problems.joining import joined, without_fallback
from problems.spec import ProblemSpec, Rung, Source
from problems.text import read_text
from sandbox.job import MAX_SOURCE_BYTES

_COPY_SHARE = 0.9  # of lines in common, from which a file is a ladder kernel with other constants or comments
_HEADER_COPY_SHARE = 0.7  # for one that uses the Hopper header, whose functions a copy may spell out as PTX


def choose(problem: ProblemSpec, start: str | None) -> ev.Proposed | None:
    """Step 0 for `--start`. None for `best`, which depends on the GPU: see `best_rung`."""
    if start is None:
        return _starter(problem, 0)
    if start == "best":
        if not catalog.ladder(problem.ref):
            raise UserError(f"--start best: no kernels ship for {problem.ref.name}. Give a file, or leave it out")
        return None
    place, colon, number = start.rpartition(":")
    if os.path.isdir(start):
        return _recorded(problem, Path(start), "best")
    if colon and not os.path.exists(start) and re.fullmatch(r"-?\d{1,9}|best", number):
        return _recorded(problem, Path(place), number)
    source = read_kernel(Path(start))
    if not source.code.strip():
        raise UserError(f"{Path(start)} is empty: a kernel file defines custom_kernel(data)")
    return ev.Proposed(
        step=0, purpose="start", author="person", source=source, rests_on_ladder=is_ladder_copy(problem, source)
    )


def best_rung(problem: ProblemSpec, arch: str | None) -> ev.Proposed:
    """Step 0 for `--start best`: the last shipped kernel that runs on this architecture."""
    if not (rung := last_rung(problem, arch)):
        raise UserError(f"--start best: no shipped kernel of {problem.ref.name} runs here. Leave it out")
    return from_rung(rung, Hypothesis(structure=rung.structure), step=0, purpose="start")


def from_rung(rung: Rung, hypothesis: Hypothesis, **place: Any) -> ev.Proposed:
    """A shipped kernel as a step. `place` gives its index, purpose and parent."""
    shipped: dict[str, Any] = {"author": "playbook", "source": rung.source, "rung": rung.name, "rests_on_ladder": True}
    return ev.Proposed(hypothesis=hypothesis, **shipped, **place)


def carried_over(session: Session, *, from_ladder: bool = True) -> ev.Proposed:
    """The start of a later segment: the best kernel so far, or else the first. Steps may be judged out of order."""
    steps = [step for step in session.steps if step.source and (from_ladder or not step.rests_on_ladder)]
    judged = {event.step: at for at, event in enumerate(session.events) if isinstance(event, ev.Judged)}
    promoted = sorted((step for step in steps if step.promoted), key=lambda step: judged[step.index])
    leaders = promoted or [step for step in steps if step.purpose == "start"]
    if not leaders:
        return _starter(session.problem, len(session.steps))
    start = copy_of(session, leaders[-1], len(session.steps), "start")
    return start.model_copy(update={"parent": leaders[-1].index})


def copy_of(session: Session, step: Step, index: int, purpose: ev.Purpose) -> ev.Proposed:
    """A recorded step's kernel as a new step, still credited to whoever wrote it."""
    return ev.Proposed(
        step=index,
        purpose=purpose,
        author=step.author,
        source=step.source,
        hypothesis=step.hypothesis if purpose == "rerun" else Hypothesis(structure=step.hypothesis.structure),
        own_hypothesis=step.own_hypothesis if purpose == "rerun" else None,
        model=step.model,
        client=step.client,
        unconfined=step.unconfined,
        rung=step.rung,
        rests_on_ladder=step.rests_on_ladder,
        origin=Origin(session=session.name, step=step.index),
    )


def failed(step: Step) -> bool:
    """Whether a starting kernel is no base to build on. One that merely cannot run on this machine still is."""
    return step.purpose == "start" and step.status not in ("ok", "unsupported", "pending")


def last_rung(problem: ProblemSpec, arch: str | None) -> Rung | None:
    return next((rung for rung in reversed(catalog.ladder(problem.ref)) if runs_on(rung, arch)), None)


def runs_on(rung: Rung, arch: str | None) -> bool:
    return rung.needs in (None, arch)


def read_kernel(path: Path) -> Source:
    code = joined(read_text(path, MAX_SOURCE_BYTES), path)
    return Source(code=code, suffix=".cu" if path.suffix.lower() == ".cu" else ".py")


def code_lines(source: Source) -> list[str]:
    """What is left of a kernel without blank lines and trailing spaces."""
    return [line.rstrip() for line in source.code.splitlines() if line.strip()]


def is_ladder_copy(problem: ProblemSpec, source: Source) -> bool:
    lines = set(code_lines(source))
    for rung in catalog.ladder(problem.ref):
        shipped = set(code_lines(Source(code=without_fallback(rung.source.code))))  # a copy may leave that out
        share = _HEADER_COPY_SHARE if "warplog_hopper.cuh" in rung.source.code else _COPY_SHARE
        recorded = _lines_before_tidying(rung)
        if len(lines & shipped) >= share * len(shipped) or (
            recorded and len(lines & recorded) >= share * len(recorded)
        ):
            return True
    hashes = line_hashes(source)
    return any(len(hashes & old) >= _COPY_SHARE * len(old) for old in catalog.replaced_rungs(problem.ref))


def line_hashes(source: Source) -> set[str]:
    return {f"{zlib.crc32(line.encode(errors='replace')):08x}" for line in code_lines(source)}


def _lines_before_tidying(rung: Rung) -> set[str]:
    """Empty for a rung that no session wrote, and in a wheel, which has no recorded sessions."""
    path = Path(catalog.__file__).parents[1] / (rung.tidied_from or "")
    return set(code_lines(read_kernel(path))) if path.is_file() else set()


def rests_on_ladder_now(problem: ProblemSpec, step: Step) -> bool:
    """As it was recorded, or because its kernel has joined the ladder since."""
    return step.rests_on_ladder or (step.source is not None and is_ladder_copy(problem, step.source))


def _starter(problem: ProblemSpec, index: int) -> ev.Proposed:
    hypothesis = Hypothesis(structure=problem.starter_structure or None)
    return ev.Proposed(step=index, purpose="start", author="starter", source=problem.starter, hypothesis=hypothesis)


def _recorded(problem: ProblemSpec, path: Path, number: str) -> ev.Proposed:
    session = read_session(path)
    if session.problem.ref.name != problem.ref.name:
        raise UserError(f"--start: {path} is a session on {session.problem.ref.name}, not on {problem.ref.name}")
    step = session.best if number == "best" else next((s for s in session.steps if s.index == int(number)), None)
    if step is None or step.source is None:
        wanted = "no correct kernel" if number == "best" else f"no kernel at step {number}"
        raise UserError(f"--start: {path} has {wanted}. `agent show {path}` lists its steps")
    return copy_of(session, step, 0, "start").model_copy(update={"rests_on_ladder": rests_on_ladder_now(problem, step)})
