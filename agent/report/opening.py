"""The first page: the result, in figures, a paragraph and a chart."""

from agent.diagnosis.passes import describe_passes
from agent.report import facts, figures, reach
from agent.report.document import Block, Paragraph, Span, Table, Text, Tile, Tiles, Words, sentences, text
from agent.report.measurement import comparisons, peak_memory, peers
from agent.report.selection import KeySteps
from agent.report.wording import cut, listed, micro, percent, ratio, steps_named, time
from agent.text import count
from agent.worklog import Segment, Session, Step

_MUCH_SLOWER = 1.2


def overview(stories: list[KeySteps]) -> Table:
    """One row for each session, in the order given: a list, not a ranking."""
    rows: list[list[Words]] = []
    for story in stories:
        best = story.session.best
        segment = facts.segment_of(story.session, best) if best else story.session.segment
        row: list[Words] = [
            f"{story.number}. {story.name}",
            segment.device_name if segment else "–",
            str(len(story.session.steps)),
        ]
        if best:
            ratios = (best.aim_speedup, None if facts.peer_is_baseline(best) else best.aim_peer_ratio)
            row += [facts.result(best), *(ratio(each) + (facts.mark(best) if each else "") for each in ratios)]
        rows.append(row if best else [*row, Span("no correct kernel", "bad"), "–", "–"])
    head = ["Session", "Device", "Steps", "Final time", "× baseline", "× peer"]
    return Table.of(head, rows, "wwrrrr", "The sessions in this report. Each row's ratios are from its own device.")


def result(story: KeySteps) -> list[Block]:
    session, best = story.session, story.session.best
    blocks: list[Block | None] = [_tiles(best) if best and best.time_ms else None]
    blocks.append(Paragraph(sentences(_task(story), _achievement(session))))
    blocks += [figures.progress(story, segment) for segment in session.segments]
    blocks += [
        Paragraph(text(_other_segment(session, each)))
        for each in session.segments
        if best and each.index != best.segment
    ]
    blocks += [_cases(best), reach.neighbours_table(best)] if best else []
    return [block for block in blocks if block]


def _tiles(best: Step) -> Tiles:
    case, mark = best.headline, facts.mark(best)
    pairs = [(time(best.aim_ms), f"{best.aim.kind if best.aim else 'final kernel'}, step {best.index}")]
    pairs += [(ratio(best.aim_speedup), "against the baseline")] if best.aim_speedup else []
    if best.aim_peer_ratio and not facts.peer_is_baseline(best):
        pairs.append((ratio(best.aim_peer_ratio), f"against {cut(best.peer_name, 40)}"))
    if case and case.roofline and not best.aim:
        floor = "estimated floor" if case.roofline.estimated else "floor"
        pairs.append((percent(case.roofline.share), f"of the {floor} reached"))
    return Tiles([Tile(text(value + mark), text(label)) for value, label in pairs])


def _task(story: KeySteps) -> Text:
    case = story.session.best.headline if story.session.best and not story.session.best.aim else None
    params = {name: value for name, value in case.params.items() if name != "seed"} if case else {}
    shape = ", ".join(f"{name} = {format(value, ',' if type(value) is int else '')}" for name, value in params.items())
    summary = cut(story.session.problem.summary, 300).rstrip(".")
    return text(
        Span(f"{story.name}.", "strong"),
        f" {summary}" if summary else "",
        f" ({cut(shape, 200)})" if shape else "",
        "." if summary or shape else "",
    )


def _achievement(session: Session) -> Text:
    best = session.best
    steps = [step for step in session.steps if best is None or step.segment == best.segment]
    tried = sum(facts.is_change(step) and step.status != "pending" for step in steps)
    attempts = count(tried, "attempt")
    if best is None:
        if not any(step.verdict for step in steps):
            return text("No kernel has been judged yet.")
        return text("No kernel passed the checks, so there is no time to report.")
    first, where = facts.first_timed(session, best), session.segments[best.segment].device_name
    if not best.time_ms:
        passed = sum(step.status == "ok" for step in steps)
        return sentences(
            f"Of {count(sum(bool(step.verdict) for step in steps), 'kernel')} judged on {where}, {passed} passed.",
            f"The final one, step {best.index}, was not timed, so no speed-up is claimed.",
        )
    final = time(best.aim_ms) + facts.mark(best)
    if not tried and best.parent is not None and any(map(facts.is_change, session.steps)):
        course = f"Step {best.index} is the kernel of step {best.parent}, measured again: {final} on {where}."
    elif not tried:
        course = f"No change was tried: step {best.index} runs in {final} on {where}."
    elif first is best:
        course = f"After {attempts}, no time had improved on that of step {best.index}: {final} on {where}."
    else:
        course = f"In {attempts} its time on {where} went from {time(first.aim_ms)} to {final}."
    again = session.best_retimed_ms
    gains = sorted((gain, step.index) for step in steps if step.promoted and (gain := facts.gain(session, step)))
    return sentences(
        f"A step's time is the {best.aim.kind} of its times on the timed cases." if best.aim else None,
        course,
        f"It took {time(again)} when last timed, so one of the runs may be disturbed." if again else None,
        comparisons(best, intervals=True),
        peers(best),
        micro(describe_passes(best.profile)),
        peak_memory(best),
        _slower_inputs(best),
        f"The largest single gain, {ratio(gains[-1][0])}, came at step {gains[-1][1]}." if len(gains) > 1 else None,
    )


def _slower_inputs(best: Step) -> str | None:
    case = best.headline
    slower = [
        f"{time(ms)} on “{cut(family, 60)}”"
        for family, ms in (case.family_ms.items() if case else ())
        if case and ms > _MUCH_SLOWER * case.time_ms
    ]
    return (
        f"On other inputs of {'the first' if best.aim else 'that'} shape it is slower: {listed(slower)}."
        if slower
        else None
    )


def _other_segment(session: Session, segment: Segment) -> str:
    steps = session.steps_in(segment.index)
    if not steps:
        return f"The session was also opened on {segment.device_name}, where no step was taken."
    manner = " at the small size" * (segment.size == "small")
    manner += " by the published check" * (segment.check == "published")
    best = session.steps[segment.best] if segment.best is not None else None
    there = f"The best there was step {best.index}: {facts.result(best).text}." if best else "None passed there."
    return f"Measured apart, on {segment.device_name}{manner}: {steps_named([step.index for step in steps])}. {there}"


def _cases(best: Step) -> Table | None:
    verdict = best.verdict
    if verdict is None or len(verdict.cases) < 2:
        return None
    rows = [
        [
            case.name,
            time(case.time_ms) + facts.mark(best),
            ratio(case.speedup.value if case.speedup else None),
            case.fastest_peer or "–",
            ratio(case.peer_ratio.value if case.peer_ratio else None),
        ]
        for case in verdict.cases[:20]
    ]
    caption = f"Step {best.index} on each timed case. "
    if verdict.aim and verdict.aim.kind == "weighted total":
        caption += (
            f"Their weights are {listed(f'{verdict.aim.weights.get(case.name, 0):g}' for case in verdict.cases[:20])}. "
        )
    caption += (
        "Profiles, floors and peak memory are those of the first." if verdict.aim else "The first is the headline."
    )
    if verdict.gate and verdict.gate_passed is not None:
        caption += f" The gate of {ratio(verdict.gate)} the baseline was {'met' if verdict.gate_passed else 'missed'}."
    return Table.of(["Case", "Time", "× baseline", "Fastest peer measured", "× peer"], rows, "wrrwr", caption)
