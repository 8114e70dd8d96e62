"""`agent show` and `agent replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from agent.accelerate.record import RunRecord, find_runs, is_run
from agent.cli.common import Exit, print_json
from agent.cli.options import (
    HARNESS,
    Flags,
    JsonOption,
    SessionArgument,
    with_options,
)
from agent.errors import UserError
from agent.loop.rerun import run_again
from agent.settings import load_settings
from agent.views import comparison, json_view, keyboard, summary, words
from agent.views import replay as playback
from agent.views.live import watching
from agent.views.rows import console, say
from agent.views.whole_model import show_assembly
from agent.worklog import LogError, Session, find_sessions, read_session
from agent.worklog.files import EVENTS

StepOption = Annotated[int | None, typer.Option(metavar="N", help="This step alone.")]
_WITH = "What to print with each step"


def show(
    session: Annotated[
        Path | None, typer.Argument(metavar="[SESSION]", help="A session, or a folder of sessions.", show_default=False)
    ] = None,
    log_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The sessions to list. Default: logs.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a session's steps and result. With no SESSION, list the sessions."""
    if session is None:
        _list(load_settings(log_dir=log_dir).log_dir, as_json)
    elif not (session / EVENTS).exists() and find_sessions(session):
        _list(session, as_json)
    elif as_json:
        print_json(json_view.session_json(read_session(session)))
    else:
        found = read_session(session)
        summary.print_opening(console(), found)
        playback.play(console(), found, found.steps, (), whole=False)
        summary.print_ending(found)


@with_options(*HARNESS, without="allow_weak")
def replay(
    flags: Flags,
    session: SessionArgument,
    step: StepOption = None,
    prompts: Annotated[
        bool, typer.Option("--prompts", help="The prompt and its answer.", rich_help_panel=_WITH)
    ] = False,
    diffs: Annotated[bool, typer.Option("--diffs", help="The change to the code.", rich_help_panel=_WITH)] = False,
    code: Annotated[bool, typer.Option("--code", help="The whole kernel.", rich_help_panel=_WITH)] = False,
    results: Annotated[
        bool, typer.Option("--results", help="The whole verdict and profile.", rich_help_panel=_WITH)
    ] = False,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Judge the kernels again, as a new session, and compare the figures.")
    ] = False,
    log_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Where a rerun goes. Default: logs.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Play a session back step by step. Without `--rerun` nothing runs, and no key, GPU or network is needed."""
    recorded = read_session(session)
    wanted = {"prompt": prompts, "answer": prompts, "diff": diffs, "code": code, "result": results}
    parts = [name for name in wanted if wanted[name]]
    where = {"log_dir": log_dir} | flags
    if rerun:
        if parts or step is not None:
            raise UserError("--rerun judges every kernel, and takes no --step, --prompts, --diffs, --code or --results")
        raise typer.Exit(_rerun(recorded, where, as_json))
    if stray := [name for name in where if where[name] is not None]:
        raise UserError(f"--{stray[0].replace('_', '-')} goes with --rerun: a replay alone runs nothing")
    _play(recorded, step, parts, as_json)


def _list(folder: Path, as_json: bool) -> None:
    sessions, unreadable = [], []
    for path in (path for place in (folder, *find_runs(folder)) for path in find_sessions(place)):
        try:
            sessions.append(read_session(path))
        except LogError as error:
            unreadable.append({"session": str(path), "error": str(error)})
    sessions.sort(key=lambda session: session.created.timestamp())
    if as_json:
        print_json({"sessions": list(map(json_view.overview_json, sessions)), "unreadable": unreadable})
        return
    if sessions:
        summary.print_listing(console(), sessions)
    elif not unreadable:
        say(console(), f"There are no sessions in {folder}. Start one with `agent optimize swiglu`.")
    if is_run(folder) and (assembly := RunRecord.read(folder).assembly):
        say(console(), "")
        show_assembly(console(), assembly)
    for entry in unreadable:
        say(console(stderr=True), f"warning: {entry['error']}", "yellow")


def _play(session: Session, number: int | None, parts: list[str], as_json: bool) -> None:
    if number is not None and not 0 <= number < len(session.steps):
        raise UserError(f"{session.path} has no step {number}: {words.step_range(session)}")
    chosen = session.steps if number is None else [session.steps[number]]
    if as_json:
        steps = [json_view.step_json(step) | json_view.details_json(session, step, parts) for step in chosen]
        print_json(json_view.session_json(session) | {"steps": steps})
        return
    screen = console()
    summary.print_opening(screen, session)
    if number is None and keyboard.terminal(screen) is screen:
        finished = playback.browse(screen, session, parts)
    else:
        playback.play(screen, session, chosen, parts)
        finished = number is None
    if finished:
        summary.print_ending(session)


def _rerun(recorded: Session, flags: dict[str, Any], as_json: bool) -> int:
    with watching(json_output=as_json) as watcher:
        new = run_again(recorded, flags, watcher)
    summary.print_ending(new, stderr=as_json)
    if as_json:
        print_json(json_view.session_json(new) | comparison.comparison_json(recorded, new))
    else:
        say(console(), "")
        comparison.print_comparison(console(), recorded, new)
    if new.stop_reason != "rerun":
        return Exit.INTERRUPTED if new.stop_reason == "interrupted" else Exit.USAGE
    return Exit.FAILED if any(pair.now_fails for pair in comparison.pairs(recorded, new)) else Exit.DONE
