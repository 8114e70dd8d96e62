"""The charts of a session, with their captions: what is plotted, and from which step each line was taken."""

from functools import partial

from agent.diagnosis.coverage import dram_traffic
from agent.diagnosis.timeline import busy_us, span_us
from agent.report import charts, counters, facts
from agent.report.document import Figure, text
from agent.report.selection import KeySteps
from agent.report.wording import capital, time
from agent.text import count
from agent.worklog import Segment, Step
from sandbox.profiling.launches import short_name
from sandbox.verdict import FAILURES, Ceilings, Roofline

_DRAM = ("dram_read", "dram_write")
_CHECKED_BY = {"†": "published check only", "‡": "measured by the course's queue"}


def progress(story: KeySteps, segment: Segment, *, titled: bool = False) -> Figure | None:
    """None if nothing in the segment was timed, or only a kernel that an untimed one replaced."""
    steps = story.session.steps_in(segment.index)
    timed = [step for step in steps if step.time_ms]
    if not timed or (len(timed) == 1 and segment.best not in (None, timed[0].index)):
        return None
    if len(steps) == 1 and len(story.session.steps) > 1:
        return None  # the text gives its time
    best = next((step for step in timed if step.index == segment.best), timed[-1])
    won = [step for step in steps if step.promoted]
    stairs = {step.index for step in won if step is won[0] or step.purpose != "start"}  # a later start was beaten
    points = [
        charts.Point(step.index, step.aim_ms, step.index in stairs, story.is_key(step))
        for step in steps
        if step.time_ms or step.status in FAILURES
    ]
    levels = _levels(best)
    remarks = [_CHECKED_BY.get(facts.mark(best)), "small size" if segment.size == "small" else None]
    remarks += ["demonstration" if story.session.rests_on_ladder else None]
    aside = f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""
    subject = f"{story.name} on {segment.device_name}{aside}"
    caption = f"{capital(best.aim.kind) if best.aim else 'Time'} by step for {subject}. Lower is faster."
    if levels:
        caption += f" The levels are those recorded with step {best.index}."
    return Figure(partial(charts.progress, points, levels, subject if titled else ""), text(caption))


def _levels(step: Step) -> list[charts.Level]:
    case = None if step.aim else step.headline
    ms = step.aim_ms or 0
    peer = case.peers.get(case.fastest_peer or "") if case else None
    floor = case.roofline if case else None
    baseline_ms = case.baseline.median_ms if case and case.baseline else ms * (step.aim_speedup or 0)
    levels = [
        charts.Level("baseline", "Baseline", baseline_ms),
        charts.Level("peer", step.peer_name, peer.median_ms if peer else ms * (step.aim_peer_ratio or 0)),
    ]
    if floor:
        levels.append(charts.Level("floor", "Estimated floor" if floor.estimated else "Floor", floor.floor_ms))
    return [level for level in levels if level.ms > 0 and not (level.kind == "peer" and facts.peer_is_baseline(step))]


def roofline(story: KeySteps, best: Step) -> Figure | None:
    """The key steps that were measured like `best`. None without a cost model and measured ceilings."""
    case, segment = best.headline, facts.segment_of(story.session, best)
    environment = (best.verdict and best.verdict.environment) or (segment and segment.environment)
    if not (case and case.roofline and case.roofline.bytes_needed and environment and environment.ceilings):
        return None
    cost, ceilings = case.roofline, environment.ceilings
    timed = [step for step in story.session.steps if step.segment == best.segment and step.time_ms]
    steps = [step for step in timed if step is best or story.is_key(step)][-12:]
    estimate = " FLOPs and bytes are estimates, counted from the reference." if cost.estimated else ""
    if cost.flops <= 0 or not ceilings.tflops.get(cost.unit):
        rates = {step.index: cost.bytes_needed / step.time_ms / 1e6 for step in steps if step.time_ms}
        caption = (
            f"The memory roof of {environment.device}: each step's useful bandwidth against the measured copy rate."
        )
        return Figure(partial(charts.bandwidth, rates, ceilings.copy_gbps), text(caption, estimate))
    marks = []
    for step in steps:
        traffic = dram_traffic(step.profile) if step.profile else None
        read, written = (counters.reading(step, key) for key in _DRAM)
        moved = traffic.moved if traffic else 0 if read is None or written is None else read + written
        if traffic.extrapolated if traffic else moved:
            estimate += f" Step {step.index}'s traffic is extrapolated from its first launches."
        speed = cost.flops / (step.time_ms or 1) / 1e9
        marks.append(charts.Mark(step.index, cost.flops / (moved or cost.bytes_needed), speed, bool(moved)))
    caption = (
        f"Roofline, from ceilings measured on {environment.device}. A step moves right as it cuts DRAM traffic, "
        "and up as it gets faster. FLOPs are those of the operation as stated."
    )
    if not all(mark.measured for mark in marks):
        caption += " A hollow point has no measured traffic, and is drawn at the bytes that the problem needs."
    draw = partial(charts.roofline, marks, ceilings.copy_gbps, _roofs(cost, ceilings), cost.flops / cost.bytes_needed)
    return Figure(draw, text(caption, estimate))


def _roofs(cost: Roofline, ceilings: Ceilings) -> dict[str, float]:
    """The roof behind the floor, in the stated operation's FLOPs; then the plain float32 one, if it is well apart."""
    work = cost.floor_flops / cost.flops or 1
    name = f"{cost.unit} roof" + ("" if abs(work - 1) < 0.01 else f" at\n{work:.2g}× the work")
    roofs = {name: ceilings.tflops[cost.unit] / work}
    if cost.unit != "fp32" and 0 < 2.5 * ceilings.tflops.get("fp32", 0) < roofs[name]:
        roofs["fp32 roof"] = ceilings.tflops["fp32"]
    return roofs


def timeline_matters(before: Step | None, step: Step) -> bool:
    """The step changed the number of launches, or the GPU idles between them."""
    now = facts.launches(step)
    if now and facts.launches(before):
        return facts.launch_count(step) != facts.launch_count(before)
    return len(now) > 1 and busy_us(now) < 0.8 * span_us(now)


def timeline(before: Step | None, step: Step) -> Figure:
    calls, accounts = {}, []
    for each in (before, step):
        if not (each and (launches := facts.launches(each))):
            continue
        made, idle_ms = facts.launch_count(each), (span_us(launches) - busy_us(launches)) / 1000
        whole = made == len(launches)
        row = f"Step {each.index}" + ("" if whole else " (part)")
        calls[row] = [launch.model_copy(update={"name": short_name(launch.name)}) for launch in launches]
        gaps = f" with {time(idle_ms)} of gaps" if idle_ms >= 0.0005 else ""
        detail = gaps if whole else f" (the first {len(launches)} are shown)"
        accounts.append(f"step {each.index} makes {count(made, 'launch', 'launches')}{detail}")
    caption = f"One traced call: {'; '.join(accounts)}. Tracing widens gaps."
    if any(launch.backward for launches in calls.values() for launch in launches):
        caption += " The backward pass begins at the black mark."
    return Figure(partial(charts.timeline, calls), text(caption))
