"""From a proposed kernel to its record: the verdict, the promotion, the diagnosis and the score of its hypothesis."""

from functools import partial

from agent.client import JudgeClient
from agent.diagnosis import diagnose, score
from agent.loop import starts
from agent.loop.machine import inspect_machine
from agent.loop.promotion import is_promoted, may_break_draw
from agent.loop.threads import as_they_finish
from agent.loop.watcher import Watcher
from agent.worklog import Session, Step, WorkLog
from agent.worklog import events as ev
from agent.worklog.privacy import shareable_verdict
from agent.worklog.session import comparable
from problems.spec import Source
from sandbox.knobs import KnobError, read_knobs
from sandbox.verdict import Verdict


class HarnessFault(Exception):
    """The harness failed on a step twice running. The step stays pending."""

    def __init__(self, step: Step, message: str) -> None:
        super().__init__(f"the harness failed on step {step.index}, which is not the kernel's fault: {message}")
        self.step = step.index


class Evaluator:
    def __init__(self, log: WorkLog, judge: JudgeClient, watcher: Watcher, machine: ev.SegmentBegan | None) -> None:
        self._log = log
        self._session = log.session
        self._judge = judge
        self._machine = machine  # None until it has been inspected
        self._watcher = watcher

    def check_machine(self) -> None:
        """Check the machine. On another kind than before, begin a segment, and measure the best kernel anew."""
        on_phase = partial(self._watcher.phase, self._session, None)
        self._machine = self._machine or inspect_machine(self._judge, self._session.problem.ref, on_phase)
        if self._session.segment is None or not comparable(self._session.segment, self._machine):
            self._log.append(self._machine.restamped())
        if not any(step.purpose == "start" for step in self._session.current_steps):
            self._log.append(starts.carried_over(self._session))

    def judge_ready(self) -> list[Step]:
        """Judge every step that has a kernel and may run, and return them. A starting kernel goes first, and alone."""
        judged = []
        while self._ready():
            self.check_machine()
            ready = self._ready()
            first = [step for step in ready if step.purpose == "start"][:1]
            judged += self._judge_together(first or ready[: self._judge.capacity])
            if first and starts.failed(first[0]) and not self._session.rerun_of:
                break
        return judged

    def _ready(self) -> list[Step]:
        for step in self._session.pending:
            if original := _judged_before(self._session, step):
                self._log.append(ev.Duplicated(step=step.index, of=original.index))
        undecided = {step.index for step in self._session.undecided}
        return [step for step in self._session.pending if step.source and step.index not in undecided]

    def _judge_together(self, steps: list[Step]) -> list[Step]:
        """All meet the same incumbent. One that beats it after another has done so stays pending, to meet that one."""
        incumbent = self._session.incumbent
        judged, failure = [], None
        for step, verdict in as_they_finish(partial(self._run, incumbent), steps, len(steps)):
            if isinstance(verdict, Exception):
                failure = verdict
            elif verdict.status == "harness_error" and not _stopped_at(self._session, step):
                failure = HarnessFault(step, verdict.message)
            elif self._session.incumbent is incumbent or not self._must_duel_again(verdict):
                self._record(step, verdict)
                judged.append(step)
        if failure:
            raise failure
        return judged

    def _must_duel_again(self, verdict: Verdict) -> bool:
        """It would replace a kernel that it has not met. The course's queue holds no duels, so there it may."""
        return verdict.judged_by == "warplog" and bool(verdict.time_ms) and is_promoted(self._session, verdict)

    def _run(self, incumbent: Step | None, step: Step) -> Verdict:
        assert step.source is not None
        is_rival = incumbent and incumbent.time_ms is not None and not self._session.needs_too_much_memory(incumbent)
        rival = incumbent.source if incumbent and is_rival else None
        seconds, complaint = self._tuning(step.source)
        on_phase = partial(self._watcher.phase, self._session, step.index)
        on_phase("waiting for a judge")
        is_start = step.purpose == "start"  # it is measured whatever memory it needs
        options = self._judge.options_with(None if is_start else self._session.settings.options.max_memory)
        judge = partial(self._judge.judge_step, self._session.problem.ref, on_phase=on_phase, options=options)
        verdict = judge(step.source, incumbent=rival, tune_seconds=seconds)
        if may_break_draw(self._session, incumbent, verdict):
            fresh = judge(verdict.tuning.source if verdict.tuning else step.source)
            duel = verdict.duel if fresh.status == "ok" else None
            verdict = fresh.model_copy(update={"duel": duel, "tuning": verdict.tuning})
        if complaint:
            verdict.notes.append(complaint)
        return verdict

    def _tuning(self, source: Source) -> tuple[float | None, str]:
        """The time for a sweep, if there is to be one; and what is wrong with the kernel's TUNE table."""
        seconds, segment = self._session.settings.tune_time, self._session.segment
        if not seconds or source.suffix != ".py" or not segment or segment.device == "cpu":
            return None, ""
        try:
            return (seconds if segment.judged_by == "warplog" and read_knobs(source.code) else None), ""
        except KnobError as error:
            return None, f"Not tuned: {error}"

    def _record(self, step: Step, verdict: Verdict) -> None:
        session, hypothesis = self._session, step.hypothesis
        before = _measured_parent(session, step) or session.incumbent
        blamed = hypothesis.counter or hypothesis.limit or step.own_hypothesis
        earlier, dueled = before.verdict if before else None, before is session.incumbent
        outcome = score(hypothesis.predicted_ms, blamed, earlier, verdict, dueled_parent=dueled)
        self._log.append(
            ev.Judged(
                step=step.index,
                verdict=verdict,
                promoted=is_promoted(session, verdict),
                diagnosis=diagnose(shareable_verdict(verdict)),
                outcome=outcome if step.is_attempt else None,
                against=before.index if before else None,
            )
        )


def _measured_parent(session: Session, step: Step) -> Step | None:
    """The step that `step` was made from, or its copy if that was on another machine, if it is correct here."""
    copies = (each for each in session.current_steps if each.purpose == "start" and each.parent == step.parent)
    parent = session.parent_of(step)
    if parent and parent.segment != step.segment:
        parent = next(copies, None)
    return parent if parent and parent.status == "ok" else None


def _judged_before(session: Session, step: Step) -> Step | None:
    if step.source is None or not step.is_attempt:
        return None
    lines, alike = starts.code_lines(step.source), _judged_with_these_options(session)
    for other in session.current_steps:
        if other.status == "ok" or (other.index in alike and other.status != "harness_error"):
            ran = [other.source] if other.edited else [other.source, other.proposed]
            if any(source and starts.code_lines(source) == lines for source in ran):
                return other
    return None


def _judged_with_these_options(session: Session) -> set[int]:
    """The steps judged since the options last changed. One that failed under another `--timeout` may pass now."""
    options, judged = None, set[int]()
    for event in session.events:
        if isinstance(event, ev.Started | ev.Resumed) and event.settings.options != options:
            options, judged = event.settings.options, set()
        elif isinstance(event, ev.Judged):
            judged.add(event.step)
    return judged


def _stopped_at(session: Session, step: Step) -> bool:
    """Whether a fault of the harness has ended a sitting at this step before. If so, the session must get past it."""
    return any(isinstance(event, ev.Stopped) and event.numbers.get("step") == step.index for event in session.events)
