"""What goes into a prompt, and what is left out of it to fit. The words are in prompts/.

The prefix depends only on the problem, the settings and the segment's first measurement, so providers can cache it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import prompts
from agent.diagnosis import Diagnosis, choose_guides
from agent.diagnosis.advice import directions
from agent.errors import UserError
from agent.loop import search, templates
from agent.models import Prompt, estimate_tokens
from agent.models.base import CHARACTERS_PER_TOKEN
from agent.worklog import Session, Step
from agent.worklog import events as ev
from problems.importers import statement
from sandbox.job import MAX_SOURCE_BYTES
from sandbox.verdict import Environment, Rules, Verdict

MOST_TOKENS = 60_000  # however large the model's context: more would cost without helping

_WITHOUT_GUIDES = 8_000  # tokens that the rest of a prompt needs; guides get half of what is left
_LEAST_CODE = 1_500  # characters
_TOOLS = {"triton": "triton", "cuda": "nvcc"}
_SOFTWARE = ("torch", "triton", "nvcc", "tilelang")


@dataclass(frozen=True)
class _Room:
    """How much of each part a prompt's body holds."""

    recent: int  # steps of the history, besides as many milestones
    width: int  # characters of a line in the history
    kernels: int  # with their counters
    trials: int  # of a sweep
    message: int  # characters of an error
    hints: int  # characters in all
    guides: bool = False
    cases: int = 12  # timed cases with all their figures; the rest show only their time
    both_kernels: bool = False  # a repair shows the best kernel too
    code: int = MAX_SOURCE_BYTES  # characters


_ROOMS = (
    _Room(recent=14, width=500, kernels=3, trials=8, message=6_000, hints=32_000, guides=True, both_kernels=True),
    _Room(recent=8, width=300, kernels=1, trials=4, message=3_000, hints=16_000),
    _Room(recent=3, width=160, kernels=1, trials=0, message=1_500, hints=8_000, cases=3),
    _Room(recent=1, width=120, kernels=0, trials=0, message=800, hints=1_000, cases=1),
)


@dataclass(frozen=True)
class _Past:
    steps: list[Step]
    left_out: int
    best: Step | None
    best_ms: float | None
    width: int


def step_prompt(
    session: Session, move: search.Move, tokens: int | None = None, *, last: bool = False, left: int | None = None
) -> Prompt:
    """The prompt for `move`, of at most `tokens`. The `last` of a session also asks for a reflection.

    `left` is the number of replies left, where other sessions draw on the same budget.
    """
    left = session.settings.budget - session.budget_used if left is None else left
    template = "repair" if move.purpose == "repair" else "optimise"
    return _fitted(session, template, move.parent, tokens, move=move, last=last, left=left)


def tool_prompt(session: Session, move: search.Move) -> tuple[Prompt, list[str]]:
    """The prompt for an agent that answers through tools, and the names of the guides, which it reads on request."""
    left = session.settings.budget - session.budget_used
    template = "repair" if move.purpose == "repair" else "optimise"
    prompt = _fitted(session, template, move.parent, None, tools=True, move=move, last=left <= 1, left=left)
    return prompt, _guide_names(session, move.parent.diagnosis)


def measurements(step: Step) -> str:
    """A judged step's times, profile and diagnosis, as the roomiest prompt gives them."""
    return templates.render("tool_result", step=step, room=_ROOMS[0])


def closing_prompt(session: Session, stop: ev.Stopped, tokens: int | None = None) -> Prompt:
    return _fitted(session, "closing", search.base(session), tokens, stop=stop)


def may_see_ladder(session: Session) -> bool:
    """Only a user who starts from a shipped kernel lets the model see one."""
    return bool(session.steps) and session.steps[0].rests_on_ladder


def _fitted(
    session: Session, template: str, step: Step, tokens: int | None, *, tools: bool = False, **values: Any
) -> Prompt:
    tokens = min(tokens or MOST_TOKENS, MOST_TOKENS)
    standing = _within(_guides(session, None), (tokens - _WITHOUT_GUIDES) // 2)
    prefix = _prefix(session, [] if tools else standing, tools)
    further = [guide for guide in _guides(session, step.diagnosis) if guide not in standing]

    def prompt(room: _Room) -> Prompt:
        body = templates.render(
            template,
            session=session,
            step=step,
            idea=search.idea_of(session, step),
            past=_past(session, room),
            hints=_latest(session.hints, room.hints),
            guides=further if room.guides and not tools else [],
            directions=directions(step.diagnosis),
            room=room,
            tools=tools,
            is_ranked=session.is_ranked,
            **values,
        )
        return Prompt(prefix, body)

    for room in _ROOMS:
        if estimate_tokens((fitted := prompt(room)).text) <= tokens:
            return fitted
    shortest = prompt(replace(room, code=_LEAST_CODE))
    spare = tokens * CHARACTERS_PER_TOKEN - len(shortest.text)
    if spare < 0:
        raise UserError(
            f"the shortest prompt for this problem has about {estimate_tokens(shortest.text):,} tokens, and the model "
            f"takes {tokens:,}: use a model with a longer context, or set WARPLOG_CONTEXT_TOKENS if it has one"
        )
    return prompt(replace(room, code=_LEAST_CODE + spare))


def _prefix(session: Session, guides: list[str], tools: bool) -> str:
    segment = session.segment
    assert segment is not None
    timed = _first_timed(session)
    machine = (timed and timed.environment) or segment.environment  # ceilings come with the first timing
    sweeps = segment.judged_by == "warplog" and segment.device != "cpu"
    rules = next((step.verdict.rules for step in session.current_steps if step.verdict and step.verdict.rules), Rules())
    text = session.problem.statement
    return templates.render(
        "brief",
        problem=session.problem,
        statement=text if segment.demands_equal_work else statement.without_equal_work(text),
        tolerance=rules.tolerance or statement.published_tolerance(text),
        has_constants=statement.has_constants(text),
        rules=rules,
        aim=timed.aim if timed else None,
        max_memory=session.settings.options.max_memory,
        is_small=segment.size == "small",
        timed_cases=len(timed.cases) if timed else 0,
        is_ranked=session.is_ranked,
        machine=machine,
        versions=[f"{name} {machine.versions[name]}" for name in _SOFTWARE if name in machine.versions],
        hopper=machine.arch in ("sm_90", None),
        method=timed.method if timed and segment.device != "cpu" else "",
        equal_work=segment.demands_equal_work,
        languages=_languages(session, segment.environment),
        tune_seconds=session.settings.tune_time if sweeps else 0,
        guides=guides,
        tools=tools,
    )


def _first_timed(session: Session) -> Verdict | None:
    return next((step.verdict for step in session.current_steps if step.verdict and step.verdict.cases), None)


def _languages(session: Session, machine: Environment) -> list[str]:
    if session.settings.language:
        return [session.settings.language]
    return [language for language, tool in _TOOLS.items() if tool in machine.versions] or list(_TOOLS)


def _guides(session: Session, diagnosis: Diagnosis | None) -> list[str]:
    return [prompts.read(name) for name in _guide_names(session, diagnosis)]


def _guide_names(session: Session, diagnosis: Diagnosis | None) -> list[str]:
    """The guides for every language that may be used, the most useful first."""
    machine, equal_work = session.environment, session.segments[-1].demands_equal_work
    assert machine is not None
    text, timed = session.problem.statement, _first_timed(session)
    lists = [
        choose_guides(language, machine.arch, diagnosis, text, equal_work=equal_work, measured=timed)
        for language in _languages(session, machine)
    ]
    ranked = sorted((rank, name) for names in lists for rank, name in enumerate(names))
    return list(dict.fromkeys(name for _, name in ranked))


def _within(texts: Iterable[str], tokens: int) -> list[str]:
    kept = []
    for text in texts:
        if (tokens := tokens - estimate_tokens(text)) < 0:
            break
        kept.append(text)
    return kept


def _latest(hints: list[str], characters: int) -> list[str]:
    """The newest hints that fit. The very newest is always there, if need be in part."""
    clipped = (templates.clip(hint, characters) for hint in reversed(hints))
    return _within(clipped, characters // CHARACTERS_PER_TOKEN + 1)[::-1]


def _past(session: Session, room: _Room) -> _Past:
    """The latest steps, and before them the latest milestones: gains, and what the user refused."""
    steps = [step for step in session.current_steps if step.status != "pending"]
    older, recent = steps[: -room.recent], steps[-room.recent :]
    milestones = [step for step in older if step.promoted or step.status == "rejected"][-room.recent :]
    return _Past(
        milestones + recent, len(older) - len(milestones), session.incumbent, session.time_to_beat_ms, room.width
    )
