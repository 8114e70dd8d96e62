"""Part 2: why the work stopped, and how much there was left to gain."""

from agent.diagnosis.advice import PHRASES
from agent.report import facts, figures
from agent.report.document import Block, Paragraph, Text, sentences, text
from agent.report.selection import KeySteps
from agent.report.wording import change_in_time, cut, listed, micro, percent, ratio, sentence, time
from agent.text import count, size
from agent.worklog import Session, Step

_REASONS = {  # the others need nothing before their recorded message
    "floor": "The work stopped because little was left to gain.",
    "plateau": "The work stopped because new ideas no longer paid.",
    "budget": "The work stopped at its budget of steps, not because the profile showed that nothing was left.",
    "cost": "The work stopped at its limit on cost, not because the profile showed that nothing was left.",
    "time": "The work stopped at its limit on time, not because the profile showed that nothing was left.",
    "error": "The work was cut short by an error.",
}
_NEAR_FLOOR = 0.7
_BOUNDS = {"memory": "memory traffic", "arithmetic": "arithmetic", "launch": "the cost of one launch"}


def why_stopped(story: KeySteps) -> list[Block]:
    session, best = story.session, story.session.best
    entries = [("Reason", _reason(session))]
    if best and best.time_ms:
        entries += [("Headroom", _headroom(best)), ("Returns", _returns(session, best)), ("What is left", _left(best))]
    else:
        lacking = "The final kernel was not timed" if best else "No kernel passed the checks"
        entries.append(("Headroom", text(f"{lacking}, so the log cannot say how much speed is left to gain.")))
    skipped = [f"{rung.rung} ({cut(rung.reason, 200).rstrip('.')})" for rung in session.skipped_rungs]
    entries.append(("Not tried", text(f"The playbook passed over {listed(skipped)}." if skipped else "")))
    blocks: list[Block] = [Paragraph(body, label) for label, body in entries if body]
    chart = figures.roofline(story, best) if best and best.time_ms else None
    return [*blocks[:2], chart, *blocks[2:]] if chart else blocks


def _reason(session: Session) -> Text:
    if session.stop is None:
        waiting = f"waiting for a {session.waiting_for}" if session.waiting_for else "running, or was cut off"
        used = f"{session.budget_used} of its budget of {count(session.settings.budget, 'step')} used"
        return text(f"The work has not stopped. It is {waiting}, with {used}.")
    return sentences(_REASONS.get(session.stop.reason), sentence(cut(session.stop.message, 800)))


def _headroom(best: Step) -> Text:
    case = best.headline
    if not (case and case.roofline and case.roofline.floor_ms and best.time_ms):
        if best.verdict and any("estimated floor" in note and "withdrawn" in note for note in best.verdict.notes):
            return text("A checked kernel beat the estimated floor, so it is withdrawn, and the room left is unknown.")
        return text("The log holds no floor for this problem on this device, so the room that is left is unknown.")
    cost, ms = case.roofline, best.time_ms
    arithmetic = f" and do {_flops(cost.floor_flops)} in {cost.unit}" if cost.floor_flops else ""
    assumes = f" (assuming {cut(cost.assumes, 300).rstrip('.')})" if cost.assumes else ""
    room = ratio(ms / cost.floor_ms)
    if ms <= cost.floor_ms:
        left = "which is at or below that floor, so the floor is no guide to what is left"
    elif ms < 1.01 * cost.floor_ms:
        left = "which is within 1% of that floor"
    elif cost.share >= _NEAR_FLOOR:
        left = f"so even a perfect kernel of this kind would be only {room} faster"
    else:
        left = f"so a kernel at the floor would be {room} faster still"
    baseline_ms = ms * (best.speedup or 0)
    closed = (baseline_ms - ms) / (baseline_ms - cost.floor_ms) if baseline_ms > 1.05 * ms > 1.05 * cost.floor_ms else 0
    return sentences(
        "These figures are for the first timed case." if best.aim else None,
        f"A call must move {'an estimated ' if cost.estimated else ''}{size(cost.bytes_needed)}{arithmetic}{assumes}.",
        f"At the measured ceilings that gives a floor of {time(cost.floor_ms)}, set by {_BOUNDS[cost.bound]}.",
        f"Step {best.index} takes {time(ms)}{facts.mark(best)}, {left}.",
        f"It closes {'over 99%' if closed > 0.99 else percent(closed)} of the gap from baseline to floor."
        if closed
        else None,
    )


def _flops(number: float) -> str:
    units = ((1e12, "TFLOP"), (1e9, "GFLOP"), (1e6, "MFLOP"))
    scale, unit = next((pair for pair in units if number >= pair[0]), (1, "FLOP"))
    return f"{number / scale:,.4g} {unit}"


def _returns(session: Session, best: Step) -> Text:
    """How the gains fell off, and what was tried after the last one."""
    steps = facts.as_judged(session, best.segment)
    won = [step for step in steps if step.promoted]
    gains = [f"{ratio(gain)} at step {step.index}" for step in won if (gain := facts.gain(session, step))]
    lead = "The gains were" if len(gains) <= 5 else "The last five gains were"
    parts = [f"{lead if len(gains) > 1 else 'The only gain was'} {listed(gains[-5:])}."] if gains else []
    after = [step for step in steps[steps.index(best) + 1 :] if facts.is_change(step) and step.status != "pending"]
    timed = sorted((step.aim_ms, step.index) for step in after if step.aim_ms)
    if after:
        untimed = f", {len(after) - len(timed)} of which gave no time" if 0 < len(timed) < len(after) else ""
        parts.append(f"After step {best.index} came {count(len(after), 'attempt')} with no gain{untimed}.")
    elif gains:
        parts.append("The last attempt was still a gain, so the log shows no plateau.")
    if timed and (best_ms := session.best_retimed_ms or best.aim_ms):
        ms, index = timed[0]
        closest = f"The closest, step {index}," if len(after) > 1 else f"Step {index}"
        why = ", but with a cliff" if session.steps[index].lost_to_cliff else ", too close to count"
        noise = why if ms < best_ms else ""
        parts.append(f"{closest} ran in {time(ms)} ({change_in_time(best_ms, ms)}{noise}).")
    return sentences(*parts)


def _left(best: Step) -> Text:
    diagnosis = best.diagnosis
    if diagnosis is None or diagnosis.limit == "unknown":
        return []
    findings = [*(diagnosis.lead.findings if diagnosis.lead else []), *diagnosis.findings]
    first = next((found for found in findings if found.limit == diagnosis.limit), None)
    if first is None:
        return text(diagnosis.headline)
    words = f"The final kernel is limited by {PHRASES[first.limit]}: {micro(first.because)}. "
    return text(words, "The harness's general advice for that limit: ", first.helps[:1].lower(), first.helps[1:])
