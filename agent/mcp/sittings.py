"""An agent's work on a session: the manual route, with a tool call in place of each `agent resume`.

A log is locked only while one call's work lasts, so the user can approve or resume from the command line in between.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from agent.client import Cancelled, JudgeClient
from agent.errors import UserError
from agent.loop import launch, prompting, replies, saved_settings, search, starts, stopping
from agent.loop.context import RunContext
from agent.loop.controller import Loop, interrupted
from agent.mcp.scope import Scope
from agent.mcp.task import ToolTask
from agent.settings import Settings
from agent.views.words import argument
from agent.worklog import Hypothesis, Session, WorkLog
from agent.worklog import events as ev
from agent.worklog.files import PROMPT, step_folder
from problems.spec import ProblemSpec, Source
from sandbox.judge.server import version
from sandbox.verdict import Verdict


@dataclass(frozen=True)
class Submission:
    source: Source
    hypothesis: Hypothesis
    parent: int | None = None  # None for the step that the brief shows
    reflection: str | None = None


class Sittings:
    def __init__(self, settings: Settings, scope: Scope, hints: Sequence[str] = ()) -> None:
        self._label, self._hints = settings.model_label, hints
        manual = {"model": "manual", "model_label": None, "base_url": None, "parallel": 1, "log_dir": scope.log_dir}
        self.settings = settings.model_copy(update=manual)
        self.scope = scope
        self.judge = JudgeClient(self.settings, keep_warm=True)
        launch.check(self._context(), hints)

    def start(self, problem: ProblemSpec, task: ToolTask) -> Session:
        return launch.optimize(problem, self._context(), task, start=self.scope.start_of(problem), hints=self._hints)

    def reopen(self, name: str, task: ToolTask) -> Session:
        """Judge what an earlier sitting left open. A session with nothing open is not changed."""
        with self._locked(name) as log:
            if _unfinished(log.session):
                self._resume(log)
                self._run(log, task)
            return log.session

    def check(self, name: str, source: Source, client: str, task: ToolTask) -> Verdict:
        with self._locked(name) as log:
            settings = self.under_server(log.session).settings
            if settings.approve:
                raise UserError("the user approves each kernel before it runs, so there are no free checks: submit it")
            problem, options = log.session.problem.ref, self.judge.options_with(settings.options.max_memory)
            verdict = self.judge.run("test", problem, source, lambda now: task.phase(None, None, now), options=options)
            log.append(ev.Checked(client=client, status=verdict.status))
            return verdict

    def submit(self, name: str, submission: Submission, client: str, task: ToolTask) -> tuple[Session, int]:
        """Add a step and judge it, unless it needs approval. Returns the session and the step's index."""
        with self._locked(name) as log:
            session = log.session
            move = self.next_move(session)
            parent = move.parent.index if submission.parent is None else submission.parent
            if not (0 <= parent < len(session.steps) and session.steps[parent].source):
                raise UserError(f"step {parent} has no kernel to build on: leave out parent, or name another step")
            self._resume(log)
            replies.withdraw_prompts(log)
            index, (prompt, _) = len(session.steps), prompting.tool_prompt(session, move)
            log.write_text(step_folder(session.path, index) / PROMPT, prompt.text)
            is_shipped = starts.is_ladder_copy(session.problem, submission.source)
            log.append(
                ev.Proposed(
                    step=index,
                    parent=parent,
                    purpose=move.purpose if parent == move.parent.index else "optimise",
                    author="model",
                    source=submission.source,
                    hypothesis=submission.hypothesis,
                    reflection=submission.reflection,
                    model=self._credit(client),
                    client=client,
                    unconfined=True,
                    rests_on_ladder=is_shipped or any(step.rests_on_ladder for step in session.current_steps),
                )
            )
            self._run(log, task, own_step=index)
            return session, index

    def finish(self, name: str, reflection: str, client: str) -> Session:
        with self._locked(name) as log:
            session = log.session
            _require_settled(session)
            if session.stop_reason in (None, "error", "interrupted"):
                self._resume(log)
                replies.withdraw_prompts(log)
                used, budget = session.budget_used, session.settings.budget
                message = f"The coding agent ended the session after {used} of {budget} steps."
                log.append(ev.Stopped(reason="agent", message=message, numbers={"used": used, "budget": budget}))
            if session.used_model:
                log.append(ev.Reflected(text=reflection, model=self._credit(client)))
            return session

    def next_move(self, session: Session, *, is_for_step: bool = True) -> search.Move:
        """What the loop would ask for. Raises while a step is open, and with `is_for_step` also past a limit."""
        _require_settled(session)
        if is_for_step and (limit := stopping.limit_reached(self.under_server(session), 0.0)):
            raise UserError(f"{limit.message} Only the user can raise it. Call finish_session, and then export")
        return search.plan(session, 1)[0]

    def under_server(self, session: Session) -> Session:
        """A copy with the settings that a sitting here would have: the server's, tightened by the session's own."""
        own, server = session.settings, saved_settings.for_log(self.settings)
        tightened = {
            "approve": server.approve or own.approve,
            "budget": server.budget if "budget" in self.settings.model_fields_set else min(server.budget, own.budget),
            "max_time": own.max_time if server.max_time is None else server.max_time,
            "language": server.language or own.language,
            "model_label": own.model_label if own.model == "manual" else None,  # for the user's next pasted reply
            "options": self.judge.options_with(server.options.max_memory or own.options.max_memory),
        }
        now = ev.Resumed(release=version(), settings=server.model_copy(update=tightened))
        hints = session.hints + [hint for hint in self._hints if hint not in session.hints]
        return replace(session, settings=now.settings, hints=hints, events=[*session.events, now])

    def _resume(self, log: WorkLog) -> None:
        resumed = self.under_server(log.session)
        log.append(resumed.events[-1])
        for hint in resumed.hints[len(log.session.hints) :]:
            log.append(ev.Hinted(text=hint))

    def _run(self, log: WorkLog, task: ToolTask, own_step: int | None = None) -> None:
        """Run the loop until it pauses or stops. A cancelled task takes back its own step, which costs no budget."""
        try:
            Loop(log, self._context(), task).run()
        except Cancelled:
            last = log.session.steps[-1] if log.session.steps else None
            if last and last.index == own_step and last.status == "pending" and not task.keeps_step:
                log.append(ev.Withdrawn(step=last.index))
                for kernel in last.folder.glob("kernel.*"):
                    kernel.unlink()
                Loop(log, self._context(), task).run()
            else:
                log.append(interrupted())
            raise

    @contextmanager
    def _locked(self, name: str) -> Iterator[WorkLog]:
        with WorkLog.open(self.scope.session(name).path) as log:
            self.scope.admit(log.session)  # it may have changed before the lock was taken
            yield log

    def _context(self) -> RunContext:
        """It is never closed, as its judge outlives the sitting."""
        context = RunContext(self.settings)
        context.judge = self.judge
        return context

    def _credit(self, client: str) -> str:
        return f"{self._label} through {client}" if self._label else client


def _unfinished(session: Session) -> bool:
    has_start = any(step.purpose == "start" and step.verdict for step in session.current_steps)
    return not has_start or any(step.answered for step in session.pending)


def _require_settled(session: Session) -> None:
    if session.undecided:
        raise UserError(approval_request(session))
    if _unfinished(session):
        raise UserError(f"a kernel has no verdict yet: call open_session with session={session.name!r} to judge it")


def approval_request(session: Session) -> str:
    return (
        f"Step {session.undecided[0].index} waits for the user's approval, which you must not give for them. Ask them "
        f"to run `agent resume {argument(session.path)}`, and then call read_step."
    )
