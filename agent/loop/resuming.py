"""Going on with a session. Whatever can be refused is refused before the log is touched."""

from pathlib import Path
from typing import Any

from agent.errors import UserError
from agent.loop import replies, saved_settings, starts
from agent.loop.answers import Answers, check_answers, record_answers, without_recorded
from agent.loop.context import RunContext
from agent.loop.controller import Loop
from agent.loop.launch import check
from agent.loop.watcher import SILENT, Watcher
from agent.worklog import Session, WorkLog
from agent.worklog import events as ev
from agent.worklog.files import REPLY, closing_folder
from sandbox.judge.server import version


def resume(path: Path, flags: dict[str, Any], answers: Answers, watcher: Watcher = SILENT) -> Session:
    """Go on with a session. `flags` are settings that replace its own; None is one that was not given."""
    with WorkLog.open(path) as log:
        settings, withheld = saved_settings.settings_for_resume(log.session, flags)
        with RunContext(settings, [log], **withheld) as context:
            check(context, answers.hints)
            if context.model.is_called and (flags.get("model") or flags.get("max_cost") is not None):
                context.model.open(watcher.notice)
            log.listeners.append(watcher.event)
            begin_sitting(log, context, answers)
            return Loop(log, context, watcher).run(then_stop=answers.stop)


def begin_sitting(log: WorkLog, context: RunContext, answers: Answers) -> None:
    """Record that the session goes on, under the settings of `context`, and what the user has brought."""
    session, before = log.session, log.session.settings
    answers = without_recorded(session, answers)
    check_answers(session, answers)
    own = [replies.read_own(session, *reply) for reply in answers.replies if answers.author == "me"]
    logged = saved_settings.for_next_sitting(before, context.settings, context.withheld)

    log.append(ev.Resumed(release=version(), settings=logged))
    saved_settings.remember(session, context.settings, context.withheld)
    record_answers(log, answers)
    replies.recover(log)
    if own or answers.hints or logged != before:
        replies.withdraw_prompts(log)  # they were written for a session that has changed since
    _measure_start_again(log)
    for reply in own:
        replies.record_own(log, reply, answers.hypothesis)


def add_reflection(path: Path, text: str) -> Session:
    """Record the closing words that the user fetched from a model. Nothing runs, and no budget is spent."""
    with WorkLog.open(path) as log:
        session = log.session
        if session.stop is None or not session.used_model:
            raise UserError("--reflection is for a model's session that has stopped: end it with `--stop` first")
        if not text.strip():
            raise UserError("the reflection is empty: save the model's whole reply, and try again")
        if replies.is_only_a_step(text):
            raise UserError("that is a step's reply, with a kernel: give the model's reply to the closing prompt")
        log.write_text(closing_folder(session.path, len(session.steps)) / REPLY, text)
        log.append(ev.Reflected(text=replies.reflection_of(text), model=session.shown_model_name))
        return session


def _measure_start_again(log: WorkLog) -> None:
    """A starter that failed showed a broken machine, which may be mended by now."""
    session = log.session
    last = session.steps[-1] if session.steps else None
    if last and last.author == "starter" and starts.failed(last) and not session.rerun_of:
        log.append(starts.copy_of(session, last, len(session.steps), "start"))
