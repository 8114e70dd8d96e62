"""A session as its events leave it. Resume, `show`, replay and the report all read this one fold."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Literal

from agent.diagnosis import Diagnosis, Outcome
from agent.diagnosis.outcome import drifted_ms
from agent.worklog import events as ev
from agent.worklog.files import PROMPT, REPLY, read_inside, step_folder
from problems.spec import ProblemSpec, Source
from sandbox.verdict import Aim, CaseResult, Environment, Neighbour, Profile, Status, Verdict

StepStatus = Status | Literal["no_kernel", "duplicate", "rejected", "pending"]


@dataclass
class Step:
    """One kernel, with the reasoning before it and the measurement after."""

    index: int
    session_path: Path
    purpose: ev.Purpose
    parent: int | None = None
    segment: int = 0
    author: ev.AuthorKind = "model"
    status: StepStatus = "pending"
    message: str = ""  # why it is not `ok`
    answered: bool = False
    proposed: Source | None = None  # as its author wrote it
    source: Source | None = None  # as it was judged: after a person's edit, and with tuned values in place
    hypothesis: ev.Hypothesis = field(default_factory=ev.Hypothesis)  # its author's
    own_hypothesis: str | None = None  # a person's, in free words
    reflection: str | None = None
    model: str | None = None
    client: str | None = None  # the coding agent that submitted it over MCP
    unconfined: bool = False
    spend: ev.Spend | None = None
    rung: str | None = None
    rests_on_ladder: bool = False
    origin: ev.Origin | None = None
    hints: list[str] = field(default_factory=list)  # those in force when it was asked for
    decisions: list[ev.Decided] = field(default_factory=list)
    verdict: Verdict | None = None
    promoted: bool = False  # it became the best when it was judged
    diagnosis: Diagnosis | None = None  # of this step's own profile
    outcome: Outcome | None = None  # of this step's hypothesis
    against: int | None = None  # the step that the outcome compares it with: its parent, or else the best until then
    dropped: str = ""  # why its kernel was left out of the whole model

    @property
    def folder(self) -> Path:
        return step_folder(self.session_path, self.index)

    @property
    def prompt(self) -> str | None:
        """Exactly what the model was sent, the system part first."""
        return read_inside(self.session_path, self.folder / PROMPT) if self.author == "model" else None

    @property
    def reply(self) -> str | None:
        return read_inside(self.session_path, self.folder / REPLY)

    @property
    def code(self) -> str | None:
        return self.source.code if self.source else None

    @property
    def hypothesis_text(self) -> str | None:
        return self.own_hypothesis or self.hypothesis.text

    @property
    def time_ms(self) -> float | None:
        return self.verdict.time_ms if self.verdict else None

    @property
    def aim(self) -> Aim | None:
        return self.verdict.aim if self.verdict else None

    @property
    def aim_ms(self) -> float | None:
        """The time by which steps are ranked: the aim's, or else the first timed case's."""
        return self.verdict.aim_ms if self.verdict else None

    @property
    def aim_speedup(self) -> float | None:
        return self.aim.speedup if self.aim else self.speedup

    @property
    def aim_peer_ratio(self) -> float | None:
        return self.aim.peer_ratio if self.aim else self.peer_ratio

    @property
    def neighbours(self) -> list[Neighbour]:
        return self.verdict.neighbours if self.verdict else []

    @property
    def cliffs(self) -> list[Neighbour]:
        return [each for each in self.neighbours if each.cliff]

    @property
    def lost_to_cliff(self) -> bool:
        """It won its duel, but was not promoted because of a cliff. Only a winner meets the incumbent on one."""
        return not self.promoted and any(each.incumbent_ms for each in self.cliffs)

    @property
    def speedup(self) -> float | None:
        return self.verdict.speedup if self.verdict else None

    @property
    def peer_ratio(self) -> float | None:
        return self.verdict.peer_ratio if self.verdict else None

    @property
    def profile(self) -> Profile | None:
        return self.verdict.profile if self.verdict else None

    @property
    def headline(self) -> CaseResult | None:
        """The first timed case, which gives the step its time."""
        return self.verdict.cases[0] if self.verdict and self.verdict.cases else None

    @property
    def peer_name(self) -> str:
        """The peer behind `aim_peer_ratio`. With an aim, each case may have another."""
        cases = self.verdict.cases[: None if self.aim else 1] if self.verdict else []
        names = {case.fastest_peer for case in cases}
        return (len(names) == 1 and names.pop()) or "the fastest peer measured"

    @property
    def edited(self) -> bool:
        """A person changed the code before it ran."""
        return any(decision.choice == "edit" for decision in self.decisions)

    @property
    def approved(self) -> bool:
        return any(decision.choice in ("approve", "approve_all") for decision in self.decisions)

    @property
    def is_attempt(self) -> bool:
        """It tries to improve on another step, rather than bringing in a kernel that existed already."""
        return self.answered and self.purpose not in ("start", "rerun")


class Segment(ev.SegmentBegan):
    """A run of steps measured in the same way on one GPU model. Only its own steps may be ranked together."""

    index: int
    best: int | None = None

    @property
    def device(self) -> str:
        return self.environment.device

    @property
    def demands_equal_work(self) -> bool:
        return self.check == "equal-work" and self.judged_by == "warplog"

    @property
    def device_name(self) -> str:
        """As a sentence names it."""
        return "the CPU" if self.device == "cpu" else self.device or "an unnamed GPU"


def comparable(*segments: ev.SegmentBegan) -> bool:
    """Whether these were measured in the same way on one kind of device, so that their times may be ranked together."""
    return len({(s.environment.device, s.environment.arch, s.size, s.check, s.judged_by) for s in segments}) == 1


@dataclass
class Session:
    path: Path
    id: str
    release: str
    created: datetime
    problem: ProblemSpec
    settings: ev.LoggedSettings  # the latest
    rerun_of: str | None = None
    steps: list[Step] = field(default_factory=list)  # steps[i].index == i
    segments: list[Segment] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    steps_before_drop: int = 0  # those after them were written knowing why the whole model last dropped a kernel
    free_checks: list[ev.Checked] = field(default_factory=list)
    skipped_rungs: list[ev.RungSkipped] = field(default_factory=list)
    reflections: list[ev.Reflected] = field(default_factory=list)
    reflection: str | None = None  # the model's closing words; forgotten if the work then goes on
    stop: ev.Stopped | None = None
    waiting_for: Literal["reply", "decision"] | None = None
    seconds: float = 0.0  # of work; the time between sittings, and a person's time to decide, are left out
    events: list[ev.Event] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def is_ranked(self) -> bool:
        """A course or a leaderboard times only the listed shapes, so a cliff stops no promotion."""
        return self.problem.leaderboard is not None or self.problem.ref.kind == "gpumode"

    @property
    def segment(self) -> Segment | None:
        return self.segments[-1] if self.segments else None

    @property
    def environment(self) -> Environment | None:
        return self.segment.environment if self.segment else None

    @property
    def device(self) -> str | None:
        return self.segment.device if self.segment else None

    @property
    def incumbent(self) -> Step | None:
        """The step that a new kernel has to beat: the best of the last segment."""
        return None if self.segment is None or self.segment.best is None else self.steps[self.segment.best]

    @property
    def best(self) -> Step | None:
        """The best step of the last segment that has one."""
        found = [segment.best for segment in self.segments if segment.best is not None]
        return self.steps[found[-1]] if found else None

    @property
    def best_retimed_ms(self) -> float | None:
        """The best kernel's time in the last duel since its promotion, if that is far from the recorded one."""
        if (best := self.best) is None:
            return None
        judged = (event for event in reversed(self.events) if isinstance(event, ev.Judged))
        later = takewhile(lambda event: event.step != best.index, judged)
        return drifted_ms(best.aim_ms, next((event.verdict for event in later if event.verdict.duel), None))

    @property
    def time_to_beat_ms(self) -> float | None:
        return (self.best_retimed_ms or self.incumbent.aim_ms) if self.incumbent else None

    def needs_too_much_memory(self, step: Step | None) -> bool:
        """Above `--max-memory`. A starting kernel may be, and so may one that was judged before the limit was set."""
        limit, cases = self.settings.options.max_memory, step.verdict.cases if step and step.verdict else []
        return limit is not None and any((case.timing.peak_bytes or 0) > limit * 2**20 for case in cases if case.timing)

    @property
    def current_steps(self) -> list[Step]:
        """Those of the last segment."""
        return self.steps_in(len(self.segments) - 1)

    @property
    def pending(self) -> list[Step]:
        return [step for step in self.steps if step.status == "pending"]

    @property
    def unanswered(self) -> list[Step]:
        """The steps whose prompts await a reply."""
        return [step for step in self.pending if not step.answered]

    @property
    def undecided(self) -> list[Step]:
        """The steps that may not run until a person has approved them."""
        waiting = [step for step in self.pending if step.is_attempt and step.author != "person" and not step.approved]
        return waiting if self.settings.approve else []

    @property
    def stop_reason(self) -> str | None:
        return self.stop.reason if self.stop else None

    @property
    def model_name(self) -> str:
        """The user's label for the model, or else its `--model`."""
        return self.settings.model_label or self.settings.model

    @property
    def shown_model_name(self) -> str:
        """A coding agent works through the manual route, and only its steps name it."""
        agents = [step.model for step in self.steps if step.client and step.model]
        return agents[-1] if agents and self.model_name == "manual" else self.model_name

    @property
    def used_model(self) -> bool:
        return any(step.answered and step.author == "model" for step in self.steps)

    @property
    def rests_on_ladder(self) -> bool:
        return any(step.rests_on_ladder for step in self.steps)

    @property
    def budget_used(self) -> int:
        """Model replies and playbook steps. A person's own kernels are free."""
        steps = sum(step.is_attempt and step.author != "person" for step in self.steps)
        return steps + sum(reflection.spend is not None for reflection in self.reflections)

    @property
    def spends(self) -> list[ev.Spend]:
        """One for each model call."""
        calls: list[Step | ev.Reflected] = [*self.steps, *self.reflections]
        return [call.spend for call in calls if call.spend]

    @property
    def spend(self) -> ev.Spend:
        """Each figure summed over the calls that reported it; None if none did."""

        def total(name: str) -> float | None:
            known = [value for spend in self.spends if (value := getattr(spend, name)) is not None]
            return sum(known) if known else None

        return ev.Spend.model_validate({name: total(name) for name in ev.Spend.model_fields})

    @property
    def cost_complete(self) -> bool:
        """False if some call's cost is unknown, so that `spend.cost_usd` is only a lower bound."""
        return all(spend.cost_usd is not None for spend in self.spends)

    def steps_in(self, segment: int) -> list[Step]:
        return [step for step in self.steps if step.segment == segment]

    def parent_of(self, step: Step) -> Step | None:
        return None if step.parent is None else self.steps[step.parent]
