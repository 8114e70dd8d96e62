"""What is printed for each event, as a session runs."""

from rich.console import Console

from agent.text import one_line
from agent.views import steps, words
from agent.views.rows import Row, print_rows, say
from agent.worklog import Session
from agent.worklog import events as ev

PLAYBOOK = "No model is used: the playbook takes kernels that ship with Warplog, and really judges each one."


class Narrator:
    """Prints events. A step's heading is repeated only where something else came between its rows."""

    def __init__(self, console: Console, *, several: bool = False) -> None:
        self._console = console
        self._several = several
        self._topic: tuple[str, int] | None = None

    def line(self, session: Session | None, text: str, style: str = "") -> None:
        self._topic = None
        say(self._console, self._prefix(session) + text, style)

    def tell(self, session: Session, event: ev.Event) -> None:
        match event:
            case ev.Started() | ev.Resumed():
                verb = "Started" if isinstance(event, ev.Started) else "Resumed"
                self.line(session, f"{verb} {session.path}: {introduction(session)}", "bold")
                if session.settings.model == "playbook" and not session.rerun_of:
                    self.line(session, PLAYBOOK)
            case ev.SegmentBegan():
                self.line(session, f"Measuring on {words.machine(session.segments[-1])}.")
                for note in event.notes:
                    self.line(session, one_line(note), "dim")
            case ev.Hinted():
                self.line(session, f"Hint: {one_line(event.text, 500)}")
            case ev.RungSkipped():
                self.line(session, one_line(f"Skipped {event.rung}: {event.reason}."), "dim")
            case ev.Proposed():
                step = session.steps[event.step]
                ended = steps.result(step) if step.status != "pending" else ()
                self._rows(session, event.step, [*steps.reasoning(session, step), *ended])
            case ev.Decided():
                self._rows(session, event.step, [steps.decision(event)])
            case ev.Judged() | ev.Duplicated():
                self._rows(session, event.step, [*steps.result(session.steps[event.step])])

    def aside(self, session: Session | None, index: int | None, text: str) -> None:
        """A line on progress, under its step's heading if that is the topic."""
        if session and self._topic == (session.id, index):
            print_rows(self._console, [Row("...", text, "dim")])
        else:
            self.line(session, text if index is None else f"step {index}: {text}", "dim")

    def _rows(self, session: Session, index: int, rows: list[Row]) -> None:
        if self._topic != (session.id, index):
            self.line(session, steps.heading(session.steps[index]), "bold cyan")
            self._topic = (session.id, index)
        print_rows(self._console, rows)

    def _prefix(self, session: Session | None) -> str:
        return f"[{one_line(session.problem.ref.name)}] " if session and self._several else ""


def introduction(session: Session) -> str:
    name = session.problem.ref.name
    if session.rerun_of and not session.settings.budget:
        return one_line(f"{name}, the kernels of {session.rerun_of} judged again")
    return one_line(f"{name}, with {session.shown_model_name}, budget {session.settings.budget}")
