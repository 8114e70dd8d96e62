"""Small readings of a step that several parts of a report need."""

import difflib
from itertools import takewhile

from agent.diagnosis import coverage
from agent.report.document import Span
from agent.report.wording import cut, time
from agent.worklog import Segment, Session, Step
from sandbox.verdict import FAILURES, Launch

LANGUAGES = {"pytorch": "PyTorch", "triton": "Triton", "cuda": "CUDA", "tilelang": "TileLang"}
_STATUSES = {  # in a table, and in a sentence after "it"
    "ok": ("correct", "passed the checks"),
    "wrong": ("wrong", "gave wrong answers"),
    "compile_error": ("did not compile", "did not compile"),
    "crashed": ("crashed", "crashed"),
    "timeout": ("timed out", "ran past the time limit"),
    "violation": ("broke a rule", "broke the harness's rules"),
    "unsupported": ("could not run", "could not run on this machine"),
    "harness_error": ("not judged", "was not judged, through a fault of the harness"),
    "no_kernel": ("no kernel", "brought no usable kernel"),
    "duplicate": ("duplicate", "repeated an earlier kernel"),
    "rejected": ("rejected", "was rejected before it ran"),
    "pending": ("unfinished", "has not been judged yet"),
}


def fate(step: Step) -> str:
    """What became of a step, to follow "it" or "which"."""
    if step.time_ms and step.promoted:
        return f"ran in {time(step.aim_ms)}"
    if step.lost_to_cliff:
        return f"ran in {time(step.aim_ms)}, but was not kept because of a cliff"
    return f"ran in {time(step.aim_ms)}, no new best" if step.time_ms else _STATUSES[step.status][1]


def result(step: Step) -> Span:
    """A step's time, or why it has none."""
    if step.time_ms:
        return Span(time(step.aim_ms) + mark(step), "strong" if step.promoted else "plain")
    if step.status == "ok":
        return Span("correct, not timed", "quiet")
    return Span(_STATUSES[step.status][0], "bad" if step.status in FAILURES else "quiet")


def mark(step: Step) -> str:
    """The sign after a figure that was not judged in full: † the published check alone, ‡ the course's queue."""
    if step.verdict is None:
        return ""
    return "‡" if step.verdict.judged_by == "course" else "†" if step.verdict.check == "published" else ""


def launches(step: Step | None) -> list[Launch]:
    return step.profile.timeline if step and step.profile else []


def launch_count(step: Step | None) -> int:
    return coverage.launch_count(step.profile) if step and step.profile else 0


def is_change(step: Step) -> bool:
    """It set out to improve on an earlier step: in this session, or in the one that this session runs again."""
    return step.is_attempt or (step.purpose == "rerun" and step.index > 0)


def peer_is_baseline(step: Step) -> bool:
    """No library was faster than the baseline, so a ratio to the fastest would only repeat the speed-up."""
    return step.peer_name == "baseline"


def segment_of(session: Session, step: Step) -> Segment | None:
    return session.segments[step.segment] if session.segments else None


def as_judged(session: Session, segment: int) -> list[Step]:
    """A segment's steps. Its start comes first, though replies that waited for the machine have lower numbers."""
    return sorted(session.steps_in(segment), key=lambda step: step.purpose != "start")


def first_timed(session: Session, like: Step) -> Step:
    """The earliest timed step that may be compared with `like`."""
    return next((step for step in as_judged(session, like.segment) if step.time_ms), like)


def best_before(session: Session, step: Step) -> Step | None:
    earlier = takewhile(lambda other: other is not step, as_judged(session, step.segment))
    return next((other for other in reversed(list(earlier)) if other.promoted), None)


def gain(session: Session, step: Step) -> float | None:
    """How many times faster `step` is than the best before it, on the same GPU."""
    before = best_before(session, step)
    if not (before and before.time_ms and step.time_ms):
        return None
    return before.aim.time_ms / step.aim.time_ms if before.aim and step.aim else before.time_ms / step.time_ms


def compared_with(session: Session, step: Step) -> Step | None:
    """The step that `step` is held against. It is never one from another segment."""
    other = best_before(session, step) if step.against is None else session.steps[step.against]
    return other if other and other.segment == step.segment and other is not step else None


def author(step: Step) -> str:
    """Who wrote a step's code and reasoning."""
    names = {"model": "the model", "person": "the author", "playbook": "the playbook", "starter": "the starter"}
    return names[step.author]


def credit(step: Step) -> str:
    """Where a step's code came from, in full."""
    model = cut(step.model, 80) if step.model and step.model != "manual" else "the model"
    words = {
        "model": f"written by {model}",
        "person": "supplied by the author",
        "playbook": "shipped in Warplog's playbook",
        "starter": "the problem's starting code",
    }[step.author]
    if step.origin:
        words += f", taken from step {step.origin.step} of {step.origin.session}"
    return words + (", edited by the author" if step.edited else "")


def diff(before: Step | None, after: Step) -> list[str]:
    """A unified diff without its two header lines; empty if either step has no code."""
    if not (before and before.code and after.code):
        return []
    return list(difflib.unified_diff(before.code.splitlines(), after.code.splitlines(), n=2, lineterm=""))[2:]
