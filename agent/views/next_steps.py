"""What the user can do next, each with the command to type."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from agent.views.words import argument
from agent.worklog import LoggedSettings, Session
from agent.worklog.files import PROMPT, REPLY, closing_folder

USE_A_MODEL = "Let a model write kernels: set ANTHROPIC_API_KEY or OPENAI_API_KEY, or use any chat window"


class Suggestion(NamedTuple):
    purpose: str
    command: str


def continuation(session: Session) -> Suggestion | None:
    """The command that goes on with the session; None where more of the same would add nothing."""
    resume, settings = f"agent resume {argument(session.path)}", session.settings
    more = f"--budget {max(settings.budget, session.budget_used + 10)}"
    if session.waiting_for:
        return answering(session, resume)
    match session.stop_reason:
        case "budget" if _is_own_work(session):  # a larger budget would bring in the playbook's kernels for good
            return Suggestion("Go on with your next kernel", f"{resume} --author me --reply kernel.py")
        case "budget" | "cost" | "time" as limit:
            return with_higher_limit(resume, limit, settings, [session])
        case "floor" | "plateau":
            return Suggestion("Go on with an idea of yours", f"{resume} {more} --hint 'YOUR IDEA'")
        case "error":
            return Suggestion("Once that is mended, go on", resume)
        case "start_failed":
            return Suggestion("Go on with a corrected kernel", f"{resume} --author me --reply kernel.py")
        case "playbook" | "rerun":
            return None
        case None:
            return Suggestion("Unless it is still running, go on", resume)
    return Suggestion("Go on", resume)


def answering(session: Session, command: str) -> Suggestion:
    """`command` with the answer that the paused `session` waits for."""
    if session.waiting_for == "decision":
        return Suggestion("Run it", f"{command} --decision approve")
    files = [f"reply{step.index}.md" for step in session.unanswered] if session.unanswered[1:] else ["reply.md"]
    purpose = "Give each prompt" if files[1:] else "Give the prompt"
    purpose += f" to a model, and save its whole reply as {', '.join(files)}"
    return Suggestion(purpose, " ".join([command, *(f"--reply {name}" for name in files)]))


def with_higher_limit(command: str, limit: str, settings: LoggedSettings, sessions: Sequence[Session]) -> Suggestion:
    """`command` with more room under the `limit` that `sessions` have reached together."""
    if limit == "cost":
        spent = max(settings.max_cost or 0, sum(session.spend.cost_usd or 0 for session in sessions))
        return Suggestion("Go on", f"{command} --max-cost {max(1, round(2 * spent, 2)):g}")
    if limit == "time":
        spent = max(settings.max_time or 0, sum(session.seconds for session in sessions) / 60)
        return Suggestion("Go on", f"{command} --max-time {round(spent) + 30}")
    used = sum(session.budget_used for session in sessions)
    return Suggestion("Go on", f"{command} --budget {max(settings.budget, used + 10)}")


def suggestions(session: Session) -> list[Suggestion]:
    folder, going_on = argument(session.path), continuation(session)
    found = [going_on] if going_on else []
    if session.waiting_for == "decision":
        found.append(Suggestion("Or turn it down", f"agent resume {folder} --decision reject --note 'WHY'"))
    if session.waiting_for or session.stop_reason in (None, "error", "interrupted", "start_failed"):
        return found
    closing = closing_folder(session.path, len(session.steps))
    is_answered = session.reflection or (closing / REPLY).exists()
    if session.settings.model == "manual" and (closing / PROMPT).is_file() and not is_answered:
        purpose = f"For the model's closing words, give it {closing / PROMPT}, and save its reply as end.md"
        found.append(Suggestion(purpose, f"agent resume {folder} --reflection end.md"))
    found += _fresh_starts(session)
    found.append(Suggestion("Read the work as a page", f"agent report {folder} -o report.html"))
    if session.best:
        name = "fast_op.py" if session.problem.ref.kind == "file" else "submission.py"
        found.append(Suggestion("Take the best kernel", f"agent export {folder} -o {name}"))
    return found


def _fresh_starts(session: Session) -> list[Suggestion]:
    resume, found = f"agent resume {argument(session.path)}", []
    if session.rerun_of:
        return []
    if session.settings.model == "playbook":
        fresh = f"agent optimize {shlex.quote(session.problem.ref.name)}"
        found.append(
            Suggestion(USE_A_MODEL, f"{fresh if session.problem.ref.kind == 'builtin' else resume} --model manual")
        )
    if session.device == "cpu":
        purpose = "Measure these kernels on a GPU (leave out --on where there is one)"
        found.append(Suggestion(purpose, f"agent replay {argument(session.path)} --rerun --on ssh://HOST"))
    return found


def _is_own_work(session: Session) -> bool:
    """Whether a person is working with no model."""
    has_own = any(step.author == "person" for step in session.steps)
    return has_own and session.settings.model == "playbook" and not session.rests_on_ladder
