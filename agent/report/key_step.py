"""One key step of Part 1, under the course's six questions.

The log keeps a hypothesis with the step that it led to. The course asks for it with the step that it is about, so a
step's "Hypothesis" and "Next" are quoted from the step that followed it.
"""

from agent.diagnosis import format_metric
from agent.diagnosis.advice import PHRASES
from agent.diagnosis.outcome import blamed_counter
from agent.report import counters, facts
from agent.report.document import Block, Heading, Listing, Paragraph, Span, Text, Words, sentences, text
from agent.report.measurement import failed_checks, prediction, runtime
from agent.report.selection import KeySteps
from agent.report.wording import capital, micro, quoted, time
from agent.worklog import Step
from sandbox.verdict import FAILURES

_AIMS = {
    "parallelism": "more parallelism",
    "memory traffic": "less memory traffic",
    "latency": "hiding latency",
    "contention": "less contention",
    "arithmetic": "faster arithmetic",
}
_SHORT_DIFF = 16  # lines; a change this small is shown


def heading(story: KeySteps, step: Step) -> Heading:
    if not facts.is_change(step):
        subject = "the starting point" if step.index == 0 else "an earlier kernel, measured again"
    elif step.purpose == "repair":
        subject = f"a repair of step {step.parent}"
    else:
        subject = _AIMS.get((step.hypothesis.direction or "").lower().removeprefix("faster "), "a new attempt")
    standing = " (the final kernel)" if step is story.session.best else ""
    if facts.is_change(step) and not step.promoted and (step.time_ms or step.status in FAILURES):
        standing = " (a setback)"
    title = text(f"Step {step.index}: {subject}", Span(standing, "quiet") if standing else None)
    return Heading(2, title, text(facts.result(step)))


def account(story: KeySteps, step: Step, told: set[int], figures: list[Block]) -> list[Block]:
    """`told` holds the steps whose hypothesis the reader has met already."""
    before = facts.compared_with(story.session, step)
    table = counters.before_and_after(before, step)
    failed = step.status != "ok"
    blocks: list[Block | None] = [
        _entry("Code", _provenance(story, step)),
        _entry("Idea", _repaired_idea(story, step, told)),
        _entry("Repair" if step.purpose == "repair" else "Idea", None if step.index in told else _idea(step)),
        _entry("Structure", _structure(story, step)),
        _small_diff(story, step),
        _entry("Runtime", runtime(story.session, step)),
        _entry("Evidence", failed_checks(step)) if failed else _entry("Statistics", counters.describe(step)),
        Listing(_first_lines(step.message), inset=True) if failed and step.verdict and step.message else table,
        counters.hottest_lines(step),
        *figures,
        _entry("Outcome", prediction(story.session, step)),
        _entry("Conclusion", _conclusion(step)),
        *_onwards(story, step),
    ]
    return [block for block in blocks if block]


def _entry(label: str, body: Words) -> Paragraph | None:
    return Paragraph(text(body), label) if body else None


def _first_lines(message: str) -> str:
    lines = message[:1500].splitlines()[:12]
    return "\n".join(lines) + ("\n…" if len("\n".join(lines)) < len(message.rstrip()) else "")


def _provenance(story: KeySteps, step: Step) -> Text:
    if step.code is None:
        return text("None: the step is waiting for a reply." if not step.answered else "None.")
    language = facts.LANGUAGES.get(step.verdict.language or "") if step.verdict else None
    words = f": {language}, {facts.credit(step)}" if language else f": {facts.credit(step)}"
    if facts.is_change(step) and step.parent is not None:
        words += f", from step {step.parent}"
    return text(Span(story.files[step.index], "code"), words, ".")


def _idea(step: Step) -> Text:
    """Why the step was tried."""
    if not facts.is_change(step):
        return []
    return sentences(_belief(step), _plan(step)) or text(f"{capital(facts.author(step))} gave no hypothesis.")


def _repaired_idea(story: KeySteps, step: Step, told: set[int]) -> Text:
    """A repair carries out the idea of the failed step that it goes back to."""
    first = step
    while first.purpose == "repair" and (parent := story.session.parent_of(first)):
        first = parent
    if first is step or first.index in told or not facts.is_change(first):
        return []
    return sentences(_idea(first), f"The first try, step {first.index}, {facts.fate(first)}.")


def _belief(step: Step) -> Text:
    parts: list[Words] = []
    if step.hypothesis.limit:
        whose = f"{capital(facts.author(step))}'s reading of step {step.parent}: " if step.parent is not None else ""
        parts.append(text(whose, quoted(step.hypothesis.limit)))
    if step.own_hypothesis:
        parts.append(text("The author's own hypothesis: ", quoted(step.own_hypothesis)))
    return sentences(*parts)


def _plan(step: Step) -> Text:
    guess = step.hypothesis
    return sentences(
        text("The change: ", quoted(guess.change)) if guess.change else None,
        f"Predicted time: {time(guess.predicted_ms)}." if guess.predicted_ms else None,
    )


def _structure(story: KeySteps, step: Step) -> Text:
    if step.code is None:
        return []
    edited = "The author then edited the code." if step.edited else None
    if step.hypothesis.structure:
        own = quoted(step.hypothesis.structure) if step.author != "starter" else step.hypothesis.structure
        return sentences(own, edited)
    if step.author == "starter" and story.session.problem.starter_structure:
        return text(story.session.problem.starter_structure)
    parent = story.session.parent_of(step)
    if step.purpose == "repair" and parent and parent.hypothesis.structure:
        return text(
            f"Not described again. Step {parent.index}, which it repairs: ", quoted(parent.hypothesis.structure)
        )
    return text("The log holds no description of this code.")


def _small_diff(story: KeySteps, step: Step) -> Listing | None:
    lines = facts.diff(story.session.parent_of(step), step)
    small = 0 < len(lines) <= _SHORT_DIFF and sum(map(len, lines)) < 2000
    return Listing("\n".join(lines), "diff", inset=True) if small else None


def _conclusion(step: Step) -> Text:
    if step.status in FAILURES:
        untested = ", so this attempt neither confirms nor refutes its hypothesis" if step.hypothesis_text else ""
        return text(f"The kernel {facts.fate(step)} and was not timed{untested}.")
    diagnosis = step.diagnosis
    if diagnosis is None:
        unknown = "Nothing shows what limits it." if step.time_ms else "Its speed is unknown."
        return text(f"The kernel is correct. {unknown}") if step.status == "ok" else []
    said = diagnosis.headline + diagnosis.roofline
    findings = [*diagnosis.findings, *(diagnosis.lead.findings if diagnosis.lead else [])]
    second = next((found for found in findings if found.because.split(";")[0] not in said), None)
    subject, verb, rest = micro(diagnosis.headline).partition(" is limited by ")
    name, bracket, share = subject.partition(" (")
    names_kernel, lesser = verb and name != "The call", second if second and second.limit != "unknown" else None
    return sentences(
        text(Span(name, "code"), bracket, share, verb, rest) if names_kernel else micro(diagnosis.headline),
        f"A lesser cost is {PHRASES[lesser.limit]}: {micro(lesser.because)}." if lesser else None,
        None if " floor " in diagnosis.headline else micro(diagnosis.roofline),
    )


def _onwards(story: KeySteps, step: Step) -> list[Block | None]:
    """The hypothesis that this step's measurements led to, and what came of it."""
    path = story.path_on(step)
    if not path:
        return [_entry("Hypothesis", _open_hypothesis(step)), _entry("Next", _dead_end(story, step))]
    follower, goal = path[0], path[-1]
    belief = _belief(follower) or f"Step {follower.index} came with no account of what limits this kernel."
    outcome = f"This became step {follower.index}, which {facts.fate(follower)}"
    outcome += "." if goal is follower else f"; step {goal.index} descends from it."
    return [
        _entry("Hypothesis", sentences(belief, _grounds(step, follower))),
        _entry("Next", sentences(_plan(follower), outcome)),
    ]


def _grounds(step: Step, follower: Step) -> Text:
    """How the hypothesis was reached: the counter that it names, and any advice in force."""
    parts: list[Words] = []
    key = blamed_counter(follower.hypothesis.counter or "") or (follower.outcome and follower.outcome.counter)
    if key and (value := counters.reading(step, key)) is not None:
        words = text(
            "The counter behind it is ", Span(counters.label_of(key), "term"), f", at {format_metric(key, value)}"
        )
        agrees = step.diagnosis is not None and step.diagnosis.counter == key
        parts.append(text(words, "; the harness's diagnosis singles out the same one." if agrees else "."))
    if follower.author == "playbook":
        parts.append("The playbook's reasoning was written in advance, not in answer to this run.")
    if follower.author == "model" and (hints := [hint for hint in follower.hints if hint not in step.hints]):
        parts.append(text("The prompt carried the author's hint: ", quoted(hints[-1], 600)))
    return sentences(*parts)


def _open_hypothesis(step: Step) -> str:
    diagnosis = step.diagnosis
    if diagnosis is None or diagnosis.limit == "unknown":
        return "No later step put one forward." if step.status == "ok" else ""
    return f"No later step tested one. The diagnosis above points to {PHRASES[diagnosis.limit]}."


def _dead_end(story: KeySteps, step: Step) -> Words:
    if step is story.session.best:
        return "The work ends here; Part 2 says why." if story.session.stop else "This is the best kernel so far."
    later = next((other for other in story.session.steps[step.index + 1 :] if facts.is_change(other)), None)
    if step.status == "rejected" and step.message:
        return text("The author turned it down: ", quoted(step.message, 600))
    if step.status == "pending":
        return None
    if later is None or later.parent is None:
        return "Nothing was built on this kernel."
    return f"Nothing was built on this kernel: step {later.index} went back to step {later.parent}."
