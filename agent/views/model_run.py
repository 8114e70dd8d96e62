"""A run on a whole model in the terminal: the table of its parts, live and at the end, and what to do next."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.table import Table

from agent.accelerate.parts import ModelPart, projected_speedup
from agent.accelerate.state import ModelRun
from agent.text import count, one_line, times
from agent.views import approval, next_steps, words
from agent.views.live import LiveView
from agent.views.next_steps import Suggestion
from agent.views.rows import Row, plain, print_rows, print_table, say
from agent.views.whole_model import show_assembly
from agent.worklog.files import PROMPT

_HEADINGS = ("part", "modules", "share", "steps", "best so far", "projected gain", "state")
_MOST_LIVE_PARTS = 10


class PartsView(LiveView):
    """Keeps the table at the foot of a terminal. Elsewhere it prints the table when a part's best kernel changes."""

    def __init__(self, screen: Console) -> None:
        super().__init__(screen, several=True, standings=False)
        self._printed: list[str] | None = None

    def show(self, run: ModelRun) -> None:
        bests = [best_so_far(part) if part.kernel else "" for part in run.parts]
        if self._animated:
            self._status.summary = _live_table(run)
        elif bests != self._printed and run.record.ending is None:
            if self._printed is not None or not run.sessions:  # a run that goes on has nothing new to show yet
                print_parts(self._screen, run)
            self._printed = bests


def print_parts(screen: Console, run: ModelRun) -> None:
    if run.parts:
        print_table(screen, _HEADINGS, [_line(run, part) for part in run.parts])
    say(screen, _totals(run))


def print_run(screen: Console, run: ModelRun, command: str) -> None:
    """The close of a sitting. `command` is the one that goes on with the run."""
    if (waiting := run.waiting) and waiting.undecided:
        say(screen, "")
        approval.print_proposal(screen, waiting, waiting.undecided[0])
    say(screen, f"\n{run.folder}", "bold")
    print_parts(screen, run)
    say(screen, "")
    print_rows(screen, [*_left_out(run), *_state(run)])
    if run.record.assembly:
        say(screen, "")
        show_assembly(screen, run.record.assembly)
    say(screen, "")
    for purpose, line in suggestions(run, command):
        say(screen, f"{purpose}:")
        say(screen, f"  {line}", "bold cyan")


def command_for(model_file: str, output: Path, log_dir: Path | None) -> str:
    """The command that goes on with a run. The run itself keeps the other options."""
    name = words.argument(Path(model_file)) if model_file.startswith("-") else shlex.quote(model_file)
    return f"agent accelerate {name} -o {words.argument(output)}" + (
        f" --log-dir {words.argument(log_dir)}" if log_dir else ""
    )


def continuation(run: ModelRun, command: str) -> Suggestion | None:
    """None where more of the same would add nothing."""
    if waiting := run.waiting:
        return next_steps.answering(waiting, command)
    reason, settings = run.stop.reason if run.stop else None, run.record.settings
    if not run.parts and run.record.assembly:
        return None
    match reason:
        case "budget" | "cost" | "time":
            return next_steps.with_higher_limit(command, reason, settings, run.sessions)
        case "playbook":
            return Suggestion(next_steps.USE_A_MODEL, f"{command} --model manual")
        case "done":
            return Suggestion("Go on with an idea of yours", f"{command} --hint 'YOUR IDEA'")
        case "error":
            return Suggestion("Once that is mended, go on", command)
    return Suggestion("Go on", command)


def suggestions(run: ModelRun, command: str) -> list[Suggestion]:
    going_on, extraction = continuation(run, command), run.record.extraction
    found = [going_on] if going_on else []
    if run.waiting and run.waiting.waiting_for == "decision":
        found.append(Suggestion("Or turn it down", f"{command} --decision reject --note 'WHY'"))
    if run.record.assembly is None:
        if any(part.kernel for part in run.parts):
            found.append(Suggestion("Or stop here, and assemble the kernels so far", f"{command} --stop"))
        return found
    if extraction and extraction.device == "cpu" and run.parts:
        purpose = "Measure the model and its kernels on a GPU (leave out --on where there is one)"
        kept = run.record.settings.options
        undone = " --device cuda" * (kept.device == "cpu") + " --size full" * (kept.size == "small")
        found.append(Suggestion(purpose, f"{command}{undone} --on ssh://HOST"))
    return [*found, Suggestion("Read the work as a page", f"agent report {words.argument(run.folder)} -o report.html")]


def best_so_far(part: ModelPart) -> str:
    kernel = part.kernel
    if kernel is None:
        return "none"
    if part.gain is None:
        return f"step {kernel.index}, correct, not timed on a GPU"
    return f"step {kernel.index}, {times(kernel.aim_speedup)} eager"


def state(run: ModelRun, part: ModelPart) -> str:
    if part.refusal:
        return "skipped"
    if part.session and part.session.waiting_for:
        return words.state(part.session)
    if done := part.why_done(run.parts):
        return "little to gain" if done.reason == "floor" else "no longer pays"
    if part.session is None:
        return "not begun"
    return "open" if part.session.stop else "at work"


def _line(run: ModelRun, part: ModelPart) -> tuple[str, ...]:
    gain = "-" if part.gain is None else f"{part.gain:.1%}"
    counts = (str(len(part.problem.modules)), f"{part.share:.1%}", str(part.steps_used))
    return (one_line(part.name), *counts, best_so_far(part), gain, state(run, part))


def _totals(run: ModelRun) -> str:
    used = f"budget {run.budget_used} of {run.record.settings.budget}; {words.usage(run.spends)}"
    if speedup := projected_speedup(run.parts):
        return f"Projected for the model: {times(speedup)} eager; {used}."
    if run.record.extraction and run.record.extraction.device == "cpu":
        return f"No GPU: the shares are a CPU's, and no gain is projected; {used}."
    return f"No gain yet; {used}."


def _live_table(run: ModelRun) -> RenderableType:
    """Holds only text, since it is drawn on another thread."""
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for part in run.parts[:_MOST_LIVE_PARTS]:
        table.add_row(*map(plain, _line(run, part)), style="cyan" if state(run, part) == "at work" else "")
    return Group(table, plain(_totals(run)))


def _left_out(run: ModelRun) -> Iterator[Row]:
    extraction = run.record.extraction
    for skipped in extraction.skipped if extraction else ():
        modules = f"{count(len(skipped.modules), 'module')}, " if skipped.modules else ""
        where = f"{skipped.kind} ({modules}{skipped.share:.1%})"
        yield Row("not a part", one_line(f"{where}: {skipped.reason}", 300))
    for note in extraction.notes if extraction else ():
        yield Row("note", one_line(note, 500))
    for part in run.parts:
        if part.refusal:
            yield Row("skipped", one_line(f"{part.name}: {part.refusal}", 500), "yellow")


def _state(run: ModelRun) -> Iterator[Row]:
    if waiting := run.waiting:
        name = one_line(waiting.problem.ref.name)
        yield Row("paused", f"{name} {words.state(waiting)}.", "yellow")
        for step in waiting.unanswered:
            yield Row("prompt", str(step.folder / PROMPT), wrap=False)
    elif run.stop:
        failed = run.stop.reason == "error"
        yield Row("stopped", run.stop.message, "bold red" if failed else "", wrap=not failed)
