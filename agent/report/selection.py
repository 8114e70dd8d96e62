"""Which steps tell a session's story, and the file that holds each one's code."""

import re
from dataclasses import dataclass

from agent.errors import UserError
from agent.report.facts import as_judged, gain, is_change
from agent.report.notes import Notes
from agent.views.words import step_range
from agent.worklog import Session, Step

MOST_GAINS = 5  # between a segment's first step and its best
_WORTH_TELLING = 1.03  # a smaller gain is a detail
_LESSONS = {"ok": 3, "wrong": 3, "violation": 2, "crashed": 2, "timeout": 2, "compile_error": 1}
_RANGE = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")


@dataclass
class KeySteps:
    """A session, as one report tells it."""

    session: Session
    number: int  # its place in the report, from 1
    key: list[Step]
    files: dict[int, str]  # a key step's index -> the name of its code in the zip
    alone: bool  # the report's only session

    @property
    def name(self) -> str:
        return self.session.problem.ref.name

    @property
    def title(self) -> str:
        return f"Session {self.number}: {self.name}"

    def is_key(self, step: Step) -> bool:
        return any(step is other for other in self.key)

    def anchor(self, step: Step) -> str:
        return f"s{self.number}-step{step.index}"

    def path_on(self, step: Step) -> list[Step]:
        """The steps from `step` (left out) to the next key step built on it; failing that, its first child."""
        for later in self.key:
            path = [later]
            while (parent := self.session.parent_of(path[0])) and parent.index > step.index:
                path.insert(0, parent)
            if parent is step and is_change(path[0]):
                return path
        return [other for other in self.session.steps if other.parent == step.index and is_change(other)][:1]


def stories(sessions: list[Session], choices: list[str], notes: Notes) -> list[KeySteps]:
    """`choices` are the values of `--steps`: none, one for all sessions, or one for each."""
    if len(choices) > 1 and len(choices) != len(sessions):
        raise UserError(
            f"--steps is given {len(choices)} times for {len(sessions)} session(s): give it once for each session, "
            "in the same order (`--steps auto` leaves one to the report)"
        )
    for number, index in notes.steps:
        if not 1 <= number <= len(sessions) or index >= len(sessions[number - 1].steps):
            raise UserError(f"the notes have remarks on step {index} of session {number}, but there is no such step")
    told: list[KeySteps] = []
    for number, session in enumerate(sessions, 1):
        choice = choices[min(number, len(choices)) - 1] if choices else "auto"
        key = _choose(session, choice, {index for place, index in notes.steps if place == number})
        told.append(KeySteps(session, number, key, {}, alone=len(sessions) == 1))
    coded = [(story, step, step.source) for story in told for step in story.key if step.source]
    for order, (story, step, source) in enumerate(coded, 1):
        problem = re.sub(r"[^A-Za-z0-9-]+", "-", story.name).strip("-")[:40] or "kernel"
        digits = max(2, len(str(len(coded))))
        story.files[step.index] = f"{order:0{digits}}_{problem}_step{step.index}{source.suffix}"
    return told


def _choose(session: Session, choice: str, remarked: set[int]) -> list[Step]:
    match choice.strip().lower():
        case "auto":
            indexes = key_steps(session) | remarked
        case "all":
            indexes = set(range(len(session.steps)))
        case _:
            indexes = _parse(choice, session)
    if left_out := remarked - indexes:
        raise UserError(f"the notes have remarks on step {min(left_out)}, which --steps leaves out: add it to --steps")
    return [session.steps[index] for index in sorted(indexes)]


def _parse(choice: str, session: Session) -> set[int]:
    indexes: set[int] = set()
    for part in choice.replace(",", " ").split() or [""]:
        found = _RANGE.fullmatch(part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UserError(
                f"--steps {choice!r} is not a list of steps: write it as 0,3,7 or 0,3-5, or `all` or `auto`"
            )
        last = int(found[2] or found[1])
        if last >= len(session.steps):
            has = step_range(session)
            raise UserError(f"{session.name} has no step {last}: {has}. `agent show {session.path}` lists them")
        indexes.update(range(int(found[1]), last + 1))
    return indexes


def key_steps(session: Session) -> set[int]:
    """Each segment's start, largest gains and best; and the slower kernel and the failure that teach most."""
    chosen: list[Step] = []
    for segment in session.segments:
        steps = [step for step in as_judged(session, segment.index) if step.answered]
        promoted = [step for step in steps if step.promoted]
        chosen += steps[:1] + promoted[:1] + promoted[-1:] + _largest_gains(session, promoted[1:-1])
    improved = any(step.promoted and is_change(step) for step in session.steps)
    setbacks = _setbacks(session)
    chosen += [step for step in setbacks if step.status == "ok" and step.time_ms]
    chosen += [step for step in setbacks if step.status != "ok"][: 1 if improved else 3]
    return {step.index for step in chosen}


def _largest_gains(session: Session, steps: list[Step]) -> list[Step]:
    gains = {step.index: gain(session, step) for step in steps}
    if not any(gains.values()):  # nothing was timed: sample evenly
        return steps[:: len(steps) // (MOST_GAINS + 1) + 1][:MOST_GAINS]
    worthy = [step for step in steps if len(steps) <= 3 or (gains[step.index] or 0) >= _WORTH_TELLING]
    return sorted(worthy, key=lambda step: -(gains[step.index] or 0))[:MOST_GAINS]


def _setbacks(session: Session) -> list[Step]:
    """The most instructive of each kind of setback, best first.

    A reasoned idea that ran and was refuted, or gave wrong answers, teaches more than a typing error does.
    """
    mended = {step.parent for step in session.steps if step.promoted}

    def lesson(step: Step) -> tuple[int, float, int]:
        reasoned = bool(step.hypothesis_text) + (step.purpose != "repair")
        refuted = step.outcome is not None and step.outcome.result == "refuted"
        points = 2 * _LESSONS[step.status] + 2 * reasoned + refuted + (step.index in mended)
        return points, -(gain(session, step) or 1), -step.index

    setbacks = [step for step in session.steps if is_change(step) and not step.promoted and step.status in _LESSONS]
    by_kind: dict[str, Step] = {}
    for step in sorted(setbacks, key=lesson, reverse=True):
        by_kind.setdefault(step.status, step)
    return list(by_kind.values())
