"""Holding a step's prediction against what was measured."""

import re
from typing import Literal

from agent.diagnosis.advice import COUNTERS
from agent.diagnosis.coverage import is_extrapolated, reading
from agent.diagnosis.summary import format_metric
from agent.diagnosis.types import Outcome
from agent.text import duration
from sandbox.profiling.metrics import METRICS, STALL_REASONS
from sandbox.verdict import Verdict

NOISE = 1.02  # a smaller gain than this is no gain, where no duel says otherwise
CLOSE = 1.25  # a prediction within this factor of the measurement was right
DRIFT = 1.1  # a kernel that is timed again and differs by more than this was disturbed once, or is on another machine

Result = Literal["confirmed", "partly", "refuted", "untested"]

_NAMES: dict[str, str] = {
    **{limit: key for limit, key in COUNTERS.items() if key},
    **{reason: f"stall_{reason}" for reason in STALL_REASONS if "_" in reason},
    **{metric.label: key for key, metric in METRICS.items()},
    **{metric.ncu: key for key, metric in METRICS.items() if metric.ncu},
    **{key: key for key in (*METRICS, "duration", "launches")},
}


def score(
    predicted_ms: float | None,
    blamed: str | None,
    before: Verdict | None,
    after: Verdict | None,
    *,
    dueled_parent: bool = True,
) -> Outcome:
    """How a prediction fared. `blamed` is any text that names a counter or a limit; `before` judged the parent.

    A duel with the parent decides whether there was a gain, since times drift between runs.
    """
    measured = after.aim_ms if after and after.status == "ok" else None
    if before and after and before.device != after.device:
        before = None  # times and counters of different GPUs are not compared
    earlier = before.aim_ms if before and (measured is None or bool(before.aim) == bool(after and after.aim)) else None
    recorded, retimed = earlier, drifted_ms(earlier, after) if dueled_parent else None
    earlier = retimed or earlier
    predicted = predicted_ms if predicted_ms and 0 < predicted_ms < float("inf") else None
    result: Result = "untested"
    if measured is None or after is None:
        summary = "The kernel was not timed, so the hypothesis is untested."
    elif after.device == "cpu":
        summary, measured, earlier = "A time on a CPU says nothing of a GPU, so the hypothesis is untested.", None, None
    else:
        summary = f"Predicted {duration(predicted)}, measured" if predicted else "No time was predicted; measured"
        summary += f" {duration(measured)}" + (f", from {duration(earlier)}." if earlier else ".")
        if recorded and retimed:
            summary += f" That is the best kernel's time in this run, though {duration(recorded)} is on record for it."
        if predicted:
            slower = max(recorded, retimed) if recorded and retimed else recorded  # a gain on either was promised
            result = _result(predicted, measured, slower, after.won_duel if dueled_parent and before else None)
        if after.duel and not after.won_duel and (gain := after.duel.ratio.value - 1) > 0:
            summary += f" In turns with the best kernel it was {gain:.1%} faster, which is within the noise."
    key = blamed_counter(blamed or "")
    old, new = (reading(side.profile, key) if side and side.profile and key else None for side in (before, after))
    if key and old is not None and new is not None:
        summary += f" {key} went from {format_metric(key, old)} to {format_metric(key, new)}"
        is_total = key == "duration" or (key in METRICS and METRICS[key].merge == "sum")
        guessed = is_total and any(side and side.profile and is_extrapolated(side.profile) for side in (before, after))
        summary += ", extrapolated from the first launches." if guessed else "."
    return Outcome(
        result=result,
        summary=summary,
        predicted_ms=predicted,
        before_ms=earlier,
        measured_ms=measured,
        counter=key,
        counter_before=old,
        counter_after=new,
    )


def drifted_ms(recorded: float | None, challenger: Verdict | None) -> float | None:
    """The best kernel's time in its duel with `challenger`, if that is far from the one `recorded` for it."""
    now = challenger.duel.incumbent_ms if challenger and challenger.duel else None
    return now if now and recorded and max(now / recorded, recorded / now) > DRIFT else None


def blamed_counter(text: str) -> str | None:
    """The first metric that `text` names by key, label or ncu name, or that stands for a limit which it names."""
    words = _words(text)
    found = [(at, -len(name), key) for name, key in _NAMES.items() if (at := words.find(_words(name))) >= 0]
    return min(found)[2] if found else None


def _words(text: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "


def _result(predicted: float, measured: float, earlier: float | None, won: bool | None) -> Result:
    miss = max(predicted / measured, measured / predicted) if measured else float("inf")
    if earlier is None or predicted >= earlier:  # no gain was promised, so only the figure can be judged
        return "confirmed" if miss <= CLOSE else "partly" if miss <= 2 else "refuted"
    if not (measured * NOISE <= earlier if won is None else won):
        return "refuted"
    kept_promise = earlier - measured >= (earlier - predicted) / 2
    return "confirmed" if miss <= CLOSE and kept_promise else "partly"
