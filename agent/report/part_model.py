"""Part 3: what came from a model, a person or the playbook, and whether the model helped."""

import math
import re
import statistics
from collections import Counter

from agent.report import facts
from agent.report.document import Block, Paragraph, Table, Text, Words, sentences, text
from agent.report.measurement import OUTCOMES
from agent.report.selection import KeySteps
from agent.report.wording import capital, cut, listed, models_named, percent, quoted, ratio, steps_named, time
from agent.text import count
from agent.worklog import Session, Step

_MOST_QUOTED = 6


def whether_it_helped(story: KeySteps) -> list[Block]:
    session = story.session
    replies = [step for step in session.steps if step.is_attempt and step.author == "model"]
    if replies:
        entries = [
            ("In short", _verdict(session, replies)),
            ("Its use", _use(session, replies)),
            ("Its code", _code_record(replies)),
            ("Predictions", _prediction_record(replies)),
            ("Cost", _cost(session, len(replies))),
        ]
    else:
        entries = [("In short", _without_model(session))]
    entries.append(("Free checks", _free_checks(session)))
    entries.append(("The author", _person(session)))
    if session.reflection:
        entries.append(("Last word", _reflection(session.reflection)))
    blocks: list[Block] = [Paragraph(body, label) for label, body in entries if body]
    writers = {step.author for step in session.steps if step.is_attempt}
    return [*blocks, _authorship(session)] if len(writers) > 1 else blocks


def _reflection(words: str) -> Text:
    """In its own paragraphs, as it may run to most of a page."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", words.strip()))
    return text("The model's closing reflection: ", quoted("\n\n".join(paragraphs), 4000, keep_lines=True))


def _without_model(session: Session) -> Text:
    words = "No model was used in this session."
    if session.settings.model != "playbook" and any(not step.answered for step in session.steps):
        words = "No model has answered yet."
    if shipped := [step.index for step in session.steps if step.author == "playbook"]:
        words += f" The code and the reasoning of {steps_named(shipped)} ship with Warplog, as its playbook."
    if carried := [step.index for step in session.steps if step.author == "model" and step.answered]:
        words += f" The code of {steps_named(carried)} was written by a model in an earlier session."
    return text(words)


def _gain_of(session: Session, steps: list[Step]) -> float:
    """The product of the steps' gains, within the segment of the best kernel."""
    segment = session.best.segment if session.best else None
    return math.prod(facts.gain(session, step) or 1 for step in steps if step.promoted and step.segment == segment)


def _verdict(session: Session, replies: list[Step]) -> Text:
    best = session.best
    if not (best and best.aim_ms):
        correct = sum(step.status == "ok" for step in replies)
        return text(
            f"The measurements cannot say: the model gave {count(correct, 'correct kernel')}, and none was timed."
            if correct
            else "Not in this session: none of the model's replies passed the checks."
        )
    won = [step for step in replies if step.promoted and step.segment == best.segment]
    where = " on the final device" if len(session.segments) > 1 else ""
    if not won:
        return text(f"Not by the measurements: no reply of the model's improved on the best kernel{where}.")
    first = facts.first_timed(session, best)
    share, whole = _gain_of(session, won), (first.aim_ms or 0) / best.aim_ms
    which = f"Of the model's {len(replies):,} replies, {len(won)}" if len(replies) > 1 else "The model's one reply"
    words = f"By the measurements, yes. {which} set a new best time{where}"
    if whole > 1:
        part = "the whole gain of" if math.isclose(share, whole) else f"{ratio(share)} of the whole gain of"
        words += f", making {part} {ratio(whole)} over step {first.index}"
    helpers = ["sweeps of its parameters by the harness"] * any(step.verdict and step.verdict.tuning for step in won)
    helpers += ["the author's edits"] * any(step.edited for step in won)
    words += f" (with {listed(helpers)})." if helpers else "."
    if any(step.hints for step in replies):
        unaided = [step for step in won if not step.hints]
        words += (
            f" Before any hint it had reached {time(unaided[-1].aim_ms)}, at step {unaided[-1].index}."
            if unaided
            else " Every one of those gains came after a hint."
        )
    return text(words)


def _use(session: Session, replies: list[Step]) -> Text:
    each_name = dict.fromkeys(cut(step.model or session.model_name, 80) for step in replies)
    names = listed(each_name)
    if names == "manual":
        who = "Prompts and replies were carried to and from a model outside Warplog, and the log does not name it."
    elif any(step.client for step in replies):
        who = (
            f"The kernels came from {models_named(each_name)}. "
            "A coding agent gives its own name, and Warplog sees only its tool calls."
        )
    elif session.settings.model == "manual":
        who = f"The model was {names}, by the user's own label; Warplog saw only the replies passed to it."
    else:
        who = f"The model was {names}."
    read = sum(bool(step.hypothesis.limit) for step in replies)
    wrote = sum(step.code is not None for step in replies)
    repairs = sum(step.purpose == "repair" for step in replies)
    did = f"In {count(len(replies), 'reply', 'replies')} it wrote {count(wrote, 'kernel')}"
    did += f", {repairs} of them in answer to a request for a repair," if repairs else ""
    if read == len(replies):
        did += f" and said{' each time' if read > 1 else ''} what limited the kernel before it."
    else:
        did += f"; {read or 'none'} of the replies said what limited the kernel before."
    did += " It did none of the checking or timing."
    unconfined, shown = any(step.unconfined for step in replies), any(step.rests_on_ladder for step in replies)
    did += " It ran as a program with the user's own access to files and network." * unconfined
    return sentences(who, did, "It started from, or was shown, a kernel that ships with Warplog." * shown)


def _code_record(replies: list[Step]) -> Text:
    correct = sum(step.status == "ok" for step in replies)
    fates = Counter(facts.fate(step) for step in replies if step.status != "ok")
    all_settled = not any(step.status in ("pending", "harness_error") for step in replies)
    share = f" ({percent(correct / len(replies))})" if all_settled else ""
    words = f"{correct} of {len(replies)} passed the checks{share}."
    if fates:
        plural = {"was ": "were ", "has ": "have "}
        parts = [
            f"{n} {plural.get(fate[:4], fate[:4]) + fate[4:] if n > 1 else fate}" for fate, n in fates.most_common()
        ]
        words += f" Of the rest, {listed(parts)}."
    wrong = [step for step in replies if step.status == "wrong"]
    if slipped := [step.index for step in wrong if step.verdict and step.verdict.checks.published]:
        words += f" The published tolerance alone would have accepted {steps_named(slipped)}."
    return text(words)


def _free_checks(session: Session) -> Text:
    if not (checks := session.free_checks):
        return text()
    passed = sum(check.status == "ok" for check in checks)
    return text(
        f"Between steps, a coding agent had {count(len(checks), 'kernel')} checked, of which {passed} passed. "
        "These checks are not timed, cost no budget, and are not counted among the steps."
    )


def _prediction_record(replies: list[Step]) -> Text:
    outcomes = [step.outcome for step in replies if step.outcome and step.outcome.result != "untested"]
    pairs = [(each.predicted_ms, each.measured_ms) for each in outcomes if each.predicted_ms and each.measured_ms]
    if not pairs:
        return text("No predicted time could be held against a measurement.")
    if len(outcomes) == 1:
        (predicted, measured), result = pairs[0], OUTCOMES[outcomes[0].result][0]
        return text(f"The one testable prediction was {result}: {time(predicted)}, against {time(measured)} measured.")
    tally = Counter(outcome.result for outcome in outcomes)
    results = listed(f"{tally[result]} {OUTCOMES[result][0]}" for result in ("confirmed", "partly", "refuted"))
    miss = statistics.median(abs(predicted - measured) / measured for predicted, measured in pairs)
    hopeful = sum(predicted < measured for predicted, measured in pairs)
    return text(
        f"{count(len(outcomes), 'prediction')} could be tested: {results}. The median one missed the measured time by "
        f"{percent(miss)}, and {hopeful} of {len(pairs)} promised more speed than came."
    )


def _cost(session: Session, replies: int) -> Text:
    spend, calls = session.spend, max(len(session.spends), replies)
    counted = sum(each.input_tokens is not None and each.output_tokens is not None for each in session.spends)
    priced = sum(each.cost_usd is not None for each in session.spends)
    if spend.input_tokens is None or spend.output_tokens is None:
        tokens = "The number of tokens is unknown: none was reported."
    else:
        cached = f" ({spend.cached_tokens:,} from a cache)" if spend.cached_tokens else ""
        tokens = f"The model read {spend.input_tokens:,} tokens{cached} and wrote {spend.output_tokens:,}"
        tokens += "." if counted >= calls else f" in the {counted} of {calls} calls that reported them."
    if spend.cost_usd is None:
        return sentences(tokens, "The cost is unknown.")
    dollars = f"${spend.cost_usd:,.2f}" if spend.cost_usd >= 0.1 else f"${spend.cost_usd:.4f}"
    if priced < calls:
        dollars = f"at least {dollars}; that of {count(calls - priced, 'call')} is unknown"
    return sentences(tokens, f"The cost was {dollars}.")


def _person(session: Session) -> Text:
    """What the log shows a person to have done."""
    steps = session.steps
    deeds = {
        "supplied the code of": [step.index for step in steps if step.author == "person"],
        "edited the code of": [step.index for step in steps if step.edited],
        "gave the hypothesis of": [step.index for step in steps if step.own_hypothesis],
        "approved": [step.index for step in steps if step.approved],
        "rejected": [step.index for step in steps if step.status == "rejected"],
    }
    done = [f"{deed} {steps_named(indexes)}" for deed, indexes in deeds.items() if indexes]
    parts: list[Words] = [f"The author {'; '.join(done)}." if done else None]
    for step in [step for step in steps if step.status == "rejected" and step.message][:_MOST_QUOTED]:
        parts.append(text(f"On step {step.index}: ", quoted(step.message, 600)))
    for hint in session.hints[:_MOST_QUOTED]:
        since = next((f", from step {step.index}" for step in steps if hint in step.hints), "")
        parts.append(text(f"A hint{since}: ", quoted(hint, 1000)))
    if len(session.hints) > _MOST_QUOTED:
        parts.append(f"The log holds {count(len(session.hints) - _MOST_QUOTED, 'further hint')}.")
    return sentences(*parts) or text("The log records no code, edit, hint or decision from a person.")


def _authorship(session: Session) -> Table:
    by_writer: dict[str, list[Step]] = {}
    for step in session.steps:
        if step.is_attempt:
            by_writer.setdefault(capital(facts.author(step)), []).append(step)
    timed = session.best is not None and session.best.time_ms is not None
    rows = [
        [
            writer,
            str(len(steps)),
            str(sum(step.status == "ok" for step in steps)),
            str(sum(step.promoted for step in steps)) if timed else "–",
            ratio(_gain_of(session, steps) if timed else None),
        ]
        for writer, steps in by_writer.items()
    ]
    caption = "Who wrote what. A writer's gain is the product of the gains of their new bests."
    return Table.of(["Writer", "Attempts", "Correct", "New bests", "Gain"], rows, "wrrrr", caption)
