"""What to ask for next. Depth first from the best kernel, with a few more tries for an idea that has promise."""

from dataclasses import dataclass

from agent.worklog import Session, Step
from agent.worklog import events as ev
from sandbox.verdict import FAILS_ON_GPU, FAILURES

MAX_REPAIRS = 3  # in a row
MAX_RETRIES = 2  # of one idea that ran, but did not win
MAX_RETRIES_NEAR_A_WIN = 4  # of one whose last gain, made again, would beat the best
RETRY_WITHIN = 1.5  # times the best time: an idea that came out slower still is dropped
RESTRUCTURE_WITHIN = 3.0  # the same for a new structure, whose first version is seldom tuned
NO_EFFECT = 1.02  # a change in time within this factor is none
PLATEAU_IDEAS = 3  # new ideas without a gain, after which a different structure is asked for

NOT_RUN = ("no_kernel", "duplicate", "rejected")


@dataclass(frozen=True)
class Move:
    purpose: ev.Purpose
    parent: Step  # the step whose code is to be changed
    lane: int = 0  # its place among the new ideas that are asked for at once
    lanes: int = 1
    alongside: tuple[int, ...] = ()  # the steps whose ideas get another try meanwhile


def plan(session: Session, count: int) -> list[Move]:
    """`count` different things to ask for: first the ideas that deserve another try, then new ones."""
    moves = follow_ups(session)[:count]
    if len(moves) == count > 1 and moves[-1].purpose == "retry":
        moves.pop()  # a new idea is worth more than the last of several second tries
    lanes, alongside = count - len(moves), tuple(move.parent.index for move in moves)
    for lane in range(lanes):
        stuck = lane == 0 and on_plateau(session)
        moves.append(Move("restructure" if stuck else "optimise", base(session), lane, lanes, alongside))
    return moves


def base(session: Session) -> Step:
    """The kernel that a new idea starts from."""
    steps = [step for step in session.current_steps if step.verdict]
    compiled = [step for step in steps if only_compiled(session, step)]
    if compiled and (session.incumbent is None or compiled[-1].index > session.incumbent.index):
        return compiled[-1]
    return session.incumbent or [step for step in steps if step.purpose == "start"][-1]


def follow_ups(session: Session) -> list[Move]:
    """The loose ends, the latest first. One that is older than the best kernel must still promise to beat it."""
    first = base(session).index
    judged = [step for step in session.current_steps if step.verdict]
    steps = [step for step in judged if step.index >= first or _promises_gain(session, idea_of(session, step)[0])]
    taken = {step.parent for step in session.steps if step.answered and not _to_ask_again(session, step)}
    ends = (step for step in reversed(steps) if step.index not in taken and not step.promoted)
    return [move for step in ends if (move := _follow_up(session, step))]


def since_last_gain(session: Session) -> list[Step]:
    """The judged attempts among `after_last_gain`."""
    steps = after_last_gain(session)
    return [step for step in steps if step.verdict and step.is_attempt and step.status != "harness_error"]


def after_last_gain(session: Session) -> list[Step]:
    """The steps since the best time last fell by more than noise, at once or by small gains."""
    stale: list[Step] = []
    gained = 1.0
    for step in session.current_steps:
        duel = step.verdict.duel if step.verdict else None
        if step.promoted:
            gained *= duel.ratio.value if duel else NO_EFFECT
        if only_compiled(session, step) or gained >= NO_EFFECT:
            stale, gained = [], 1.0
        else:
            stale.append(step)
    return stale


def on_plateau(session: Session) -> bool:
    ideas = [step.purpose for step in since_last_gain(session) if step.purpose in ("optimise", "restructure")]
    return ideas[-PLATEAU_IDEAS:] == ["optimise"] * PLATEAU_IDEAS


def idea_of(session: Session, step: Step) -> list[Step]:
    """The steps that one idea has taken up to `step`, its first version first."""
    chain = [step]
    while chain[0].purpose in ("repair", "retry") and (parent := session.parent_of(chain[0])):
        chain.insert(0, parent)
    return chain


def only_compiled(session: Session, step: Step) -> bool:
    """It compiles, and without a GPU nothing more can be said of it."""
    verdict = step.verdict
    compiles = session.device == "cpu" and verdict and verdict.status == "unsupported" and verdict.compiled
    return bool(compiles) and not _is_at_fault(step)


def latest_unranked(session: Session) -> Step | None:
    """With no GPU: the last kernel after the best one that is not known to fail, and so may be faster on a GPU."""
    later = session.steps[session.best.index + 1 :] if session.best and session.device == "cpu" else []
    return next((step for step in reversed(later) if step.status == "ok" or only_compiled(session, step)), None)


def _is_at_fault(step: Step) -> bool:
    return step.status in FAILURES or (step.status == "unsupported" and FAILS_ON_GPU in step.message)


def _to_ask_again(session: Session, step: Step) -> bool:
    """A repair or retry that never ran does not use up its turn, unless a person refused it or it keeps happening."""
    siblings = [other for other in session.steps if other.parent == step.parent and other.status in NOT_RUN]
    return step.status in ("no_kernel", "duplicate") and len(siblings) < 2


def _follow_up(session: Session, step: Step) -> Move | None:
    chain = idea_of(session, step)
    if step.status in FAILURES or (step.status == "unsupported" and not only_compiled(session, step)):
        in_a_row = next((n for n, other in enumerate(reversed(chain)) if other.purpose != "repair"), 0)
        repairable = step.is_attempt or _is_at_fault(step)
        return Move("repair", step) if repairable and in_a_row < MAX_REPAIRS else None
    return Move("retry", step) if step.is_attempt and _has_promise(session, chain) else None


def _has_promise(session: Session, chain: list[Step]) -> bool:
    """Whether an idea that ran correctly, but did not win, may yet."""
    best_ms = session.time_to_beat_ms
    times = [step.aim_ms for step in chain if step.aim_ms]
    if not best_ms or not chain[-1].time_ms:
        return False
    is_near_a_win = len(times) > 1 and times[-1] * times[-1] / times[-2] < best_ms < times[-1]
    if sum(step.purpose == "retry" for step in chain) >= (MAX_RETRIES_NEAR_A_WIN if is_near_a_win else MAX_RETRIES):
        return False
    if chain[-1].lost_to_cliff:
        return times[-1] < best_ms * NO_EFFECT  # unless a later kernel has overtaken it
    if len(times) > 1:
        return times[-1] * NO_EFFECT < min(times[:-1])  # only while it keeps gaining
    if chain[0].purpose == "restructure":
        return times[0] <= best_ms * RESTRUCTURE_WITHIN
    duel = chain[-1].verdict.duel if chain[-1].verdict else None
    rival_ms = (
        times[0] * duel.ratio.value if duel else best_ms
    )  # an idea with no effect gains none as the best moves on
    return _promises_gain(session, chain[0]) and rival_ms * NO_EFFECT < times[0] <= best_ms * RETRY_WITHIN


def _promises_gain(session: Session, step: Step) -> bool:
    predicted, best_ms = step.hypothesis.predicted_ms, session.time_to_beat_ms
    return bool(predicted and best_ms and predicted * NO_EFFECT < best_ms)
