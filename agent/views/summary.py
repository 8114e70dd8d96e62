"""Sessions in brief: a list, an opening, and an ending with the result, its limits and what to do next."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from agent.text import count, duration, one_line, times
from agent.views import approval, batch, narration, next_steps, steps, words
from agent.views.rows import Row, console, print_rows, print_table, say
from agent.worklog import Session, Step
from agent.worklog.files import PROMPT


def print_opening(screen: Console, session: Session) -> None:
    say(screen, f"{narration.introduction(session)}; started {_date(session)}", "bold")
    say(screen, one_line(session.problem.summary, 300))


def print_listing(screen: Console, sessions: Sequence[Session]) -> None:
    headings = ("session", "started", "model", "device", "steps", "best", "baseline", "state")
    print_table(screen, headings, map(_listing_line, sessions))


def print_ending(session: Session, *, stderr: bool = False) -> None:
    screen = console(stderr=stderr)
    if session.waiting_for == "decision" and session.undecided:
        say(screen, "")
        approval.print_proposal(screen, session, session.undecided[0])
    say(screen, f"\n{one_line(session.problem.ref.name)}: {session.path}", "bold")
    print_rows(screen, [*_result(session), *_limits(session), *_authors(session), *_state(session)])
    say(screen, "")
    for purpose, command in next_steps.suggestions(session):
        say(screen, f"{purpose}:")
        say(screen, f"  {command}", "bold cyan")


def print_batch(sessions: Sequence[Session], *, stderr: bool = False) -> None:
    """The close of a run on several problems."""
    screen, totals = console(stderr=stderr), batch.totals(sessions)
    say(screen, "")
    headings = ("problem", "new kernel", "baseline", "peer", "state", "session")
    print_table(screen, headings, map(_batch_line, sessions))
    rows = [
        Row("correct", f"{_share(totals.correct, totals.problems)} got a correct new kernel"),
        Row(
            "faster", f"{_share(totals.faster, totals.problems)} beat the fastest peer measured by more than the noise"
        ),
    ]
    for mean in totals.means:
        ratios = f"{times(mean.speedup)} the baseline, {times(mean.peer_ratio)} the fastest peer measured"
        rows.append(Row("mean", f"{ratios} (geometric, over {mean.timed} timed on {mean.machine})"))
    if not totals.means:
        rows.append(Row("mean", "none: no new kernel was timed"))
    rows.append(Row("cost", words.usage([spend for session in sessions for spend in session.spends])))
    if not any(session.used_model for session in sessions):
        rows.append(Row("model", "No model was used."))
    say(screen, "")
    print_rows(screen, rows)
    for session in sessions:
        if session.waiting_for or session.stop_reason in (None, "error", "interrupted", "start_failed"):
            print_ending(session, stderr=stderr)


def _result(session: Session) -> Iterator[Row]:
    best = session.best
    if best is None or best.verdict is None or best.source is None:
        none_ran = session.steps and all(step.status == "unsupported" for step in session.steps)
        yield Row("best", f"none: no kernel {'could run here' if none_ran else 'has passed the checks'}", "yellow")
        return
    yield Row("best", f"step {best.index}: {words.figures(best)}", "bold green")
    yield from steps.cliffs(best)
    if session.needs_too_much_memory(best):
        yield Row("memory", "It needs more than --max-memory allows.", "yellow")
    if best.verdict.gate_passed is not None:
        gate = f"{times(best.verdict.gate)} the baseline on every case"
        yield Row("gate", f"{'passed' if best.verdict.gate_passed else 'missed'}: {gate}")
    yield Row("code", str(best.folder / f"kernel{best.source.suffix}"), wrap=False)
    checks = best.verdict.checks.model_dump(exclude_none=True)
    if passed := [name.replace("_", " ") for name in checks if checks[name]]:
        yield Row("passed", ", ".join(passed))
    yield Row("machine", words.machine(session.segments[best.segment]))


def _limits(session: Session) -> Iterator[Row]:
    """What a reader might take to have been measured, but was not."""
    best = session.best
    if session.device == "cpu":
        yield Row("no GPU", _without_gpu(session.current_steps), "yellow")
    elif best and best.verdict:
        verdict = best.verdict
        if verdict.time_ms is not None and verdict.judged_by == "warplog" and not verdict.timing_verified:
            yield Row("note", "The time is the runner's own: no second clock has verified it.")
        if retimed := session.best_retimed_ms:
            yield Row("note", f"It took {duration(retimed)} when last timed, so one of the runs may be disturbed.")
        if verdict.library_share:
            yield Row("note", f"Library calls take {verdict.library_share:.0%} of its time on the device.")
        if verdict.profile and verdict.profile.source == "timeline":
            yield Row("note", one_line(verdict.profile.note or "There are no hardware counters."))
        yield from (Row("note", one_line(note)) for note in verdict.notes)
    if best and best.verdict and best.verdict.unchecked:
        yield Row("unchecked", one_line("; ".join(best.verdict.unchecked), 500), "yellow")
    if skipped := dict.fromkeys(rung.rung for rung in session.skipped_rungs):
        yield Row("skipped", one_line(f"{', '.join(skipped)}: {session.skipped_rungs[-1].reason}"))


def _without_gpu(judged: list[Step]) -> str:
    ways = [step.verdict.execution for step in judged if step.verdict and step.status in ("ok", "unsupported")]
    told = {
        "cpu": "ran as plain PyTorch on the CPU, whose times say nothing of a GPU",
        "interpreted": "ran in Triton's interpreter, which checks answers but gives no time",
        "compiled": "could only be compiled",
    }
    parts = [f"{count(ways.count(way), 'kernel')} {told[way]}." for way in told if way in ways]  # type: ignore[arg-type]
    if "interpreted" in ways:
        parts.append("So the best is the latest correct kernel, not the fastest.")
    return " ".join(["No GPU time, speed-up or profile was measured.", *parts])


def _authors(session: Session) -> Iterator[Row]:
    if session.rerun_of and not session.spends:
        yield Row("model", "None was called: these are recorded kernels.")
    elif session.spends:
        calls = count(len(session.spends), "call")
        yield Row("model", one_line(f"{session.shown_model_name}: {calls}, {words.usage(session.spends)}"))
    elif session.settings.model == "playbook" and not session.used_model:
        shipped = " The playbook's kernels and reasoning ship with Warplog." * session.rests_on_ladder
        yield Row("model", f"No model was used.{shipped}")
    if session.rests_on_ladder and session.settings.model != "playbook":
        yield Row("note", "This work rests on kernels that ship with Warplog.")
    if session.reflection:
        yield Row("reflection", one_line(session.reflection, 1500))


def _state(session: Session) -> Iterator[Row]:
    if session.waiting_for == "reply":
        for step in session.unanswered:
            yield Row("paused", f"Step {step.index} waits for a model's reply.", "yellow")
            yield Row("prompt", str(step.folder / PROMPT), wrap=False)
    elif session.waiting_for == "decision":
        for step in session.undecided[:1]:
            yield Row("paused", f"Step {step.index} has not run, and waits for your decision.", "yellow")
    elif session.stop:
        failed = session.stop.reason in ("error", "start_failed")
        yield Row("stopped", session.stop.message, "bold red" if failed else "", wrap=not failed)
    else:
        yield Row("unfinished", "The session is still running, or was killed. No finished step is lost.", "yellow")


def _batch_line(session: Session) -> tuple[str, ...]:
    step = batch.achievement(session)
    lacking = "none correct" if any(other.is_attempt for other in session.steps) else "none tried"
    figures = (words.time(step), times(step.aim_speedup), times(step.aim_peer_ratio)) if step else (lacking, "-", "-")
    return (session.problem.ref.name, *figures, words.state(session), str(session.path))


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.0%})" if whole else "none"


def _listing_line(session: Session) -> tuple[str, ...]:
    best = session.best
    return (
        str(session.path),
        _date(session),
        "(a rerun)" if session.rerun_of else one_line(session.shown_model_name, 30),
        one_line(session.device or "-", 30),
        str(len(session.steps)),
        words.time(best) if best else "none",
        times(best.aim_speedup if best else None),
        words.state(session),
    )


def _date(session: Session) -> str:
    return f"{session.created.astimezone():%Y-%m-%d %H:%M}"
