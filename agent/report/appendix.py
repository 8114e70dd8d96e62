"""What follows the three parts: on paper the other steps and the prompts, on the page every step in full."""

from itertools import groupby, takewhile

from agent.report import counters, facts
from agent.report.document import Block, Fold, Listing, Paragraph, Span, Text, sentences, text
from agent.report.measurement import prediction, runtime
from agent.report.selection import KeySteps
from agent.report.wording import capital, cut, quoted, sentence, steps_named, time
from agent.text import count
from agent.worklog import Step

_GUIDE_SECTIONS = ("# Technique", "# More technique")
_WORTH_SHARING = 200  # characters: anything shorter is simply repeated
_LONGEST_ON_PAPER = 20_000  # characters of one listing
_LONGEST_ON_SCREEN = 200_000
_MOST_HIGHLIGHTED = 30  # steps; in a longer session only the key steps' code is coloured, to keep the page light


def shared_prefix(prompts: list[str]) -> str:
    """The whole paragraphs with which two or more prompts all begin."""
    columns = zip(*(prompt.split("\n\n")[:-1] for prompt in prompts), strict=False)
    common = "".join(column[0] + "\n\n" for column in takewhile(lambda column: len(set(column)) == 1, columns))
    return common if len(prompts) > 1 and len(common) >= _WORTH_SHARING else ""


def _limited(words: str, longest: int) -> str:
    if len(words) <= longest:
        return words
    return f"{words[:longest]}\n[… {len(words) - longest:,} more characters are in the session's folder]"


def printed_prompts(story: KeySteps, seen: dict[str, str]) -> list[Block]:
    """The prompts behind the key steps and behind the words that they quote, with nothing printed twice.

    `seen` holds the paragraphs that earlier sessions of the report have printed, each with its place.
    """
    cited = {step.index: step for key in story.key for step in (key, *story.path_on(key)[:1])}
    sent = {index: cited[index].prompt for index in sorted(cited)}
    prompts = {
        index: _without_guides(_without_code(story, cited[index], prompt)) for index, prompt in sent.items() if prompt
    }
    if not prompts:
        return []
    prefix = shared_prefix(list(prompts.values()))
    opening, kept = "What the model was sent", "The session's folder holds every prompt and reply whole."
    if any(cited[index].client for index in prompts):
        opening = "The prompts"
        kept = (
            "A coding agent is sent no prompt: for its steps, these are the briefs that it could read. "
            "The session's folder holds them whole."
        )
    introduction = (
        f"{opening} for {steps_named(list(prompts))}. A line in double brackets stands for text that is printed above, "
        f"for a kernel, or for Warplog's own guides. {kept}"
    )
    blocks: list[Block] = [Paragraph(text(introduction))]
    session = "" if story.alone else f" of session {story.number}"
    if prefix:
        opening = _without_repeats(prefix, f"the shared opening{session}", seen)
        blocks.append(
            Fold(text("The opening that these prompts share"), [Listing(_limited(opening, _LONGEST_ON_PAPER))])
        )
    for index, prompt in prompts.items():
        rest = _without_repeats(prompt.removeprefix(prefix), f"step {index}{session}", seen)
        rest = ("[[the shared opening]]\n\n" if prefix else "") + rest
        blocks.append(Fold(text(f"The prompt for step {index}"), [Listing(_limited(rest, _LONGEST_ON_PAPER))]))
    return blocks


def _without_code(story: KeySteps, step: Step, prompt: str) -> str:
    for earlier in reversed(story.session.steps[: step.index]):
        code = (earlier.code or "").strip()
        if len(code) >= _WORTH_SHARING:
            place = story.files.get(earlier.index, "in the session's folder")
            prompt = prompt.replace(code, f"[[the code of step {earlier.index}: {place}]]")
    return prompt


def _without_guides(prompt: str) -> str:
    """Names the technique guides instead of printing them: they run to pages, and are the same for everyone."""
    kept: list[str] = []
    fenced = skipping = False
    for line in prompt.split("\n"):
        fenced ^= line.startswith("```")
        if not fenced and line.startswith("# "):
            kept += [""] * skipping + [line]
            skipping = line.startswith(_GUIDE_SECTIONS)
        elif not skipping:
            kept.append(line)
        elif not fenced and line.startswith("## "):
            kept.append(f"[[the guide “{line[3:]}”]]")
    return "\n".join(kept)


def _without_repeats(prompt: str, place: str, seen: dict[str, str]) -> str:
    """Replaces each long run of paragraphs that one earlier prompt has printed, and adds the others to `seen`."""
    pieces = []
    for source, run in groupby(prompt.split("\n\n"), lambda paragraph: seen.setdefault(paragraph, place)):
        whole = "\n\n".join(run)
        if source != place and len(whole) >= _WORTH_SHARING and (lines := whole.strip().splitlines()):
            whole = f"[[{count(len(lines), 'line')} as for {source}, from “{cut(lines[0], 50)}”]]"
        pieces.append(whole)
    return "\n\n".join(pieces)


def journal(story: KeySteps) -> list[Block]:
    """Every step, folded."""
    prompts = {step.index: prompt for step in story.session.steps if (prompt := step.prompt)}
    prefix = shared_prefix(list(prompts.values()))
    blocks: list[Block] = []
    for step in story.session.steps:
        prompt = prompts.get(step.index, "").removeprefix(prefix)
        inside = _reasoning(story, step) + _records(story, step, prompt, bool(prefix))
        blocks.append(Fold(_summary(step), inside, story.anchor(step)))
    if prefix:
        opening = Listing(_limited(prefix, _LONGEST_ON_SCREEN))
        blocks.append(Fold(text("The opening that every prompt shares"), [opening]))
    return blocks


def _summary(step: Step) -> Text:
    change = cut(step.hypothesis.change or step.hypothesis_text or "", 80)
    return text(
        Span(f"Step {step.index}", "strong"),
        " · ",
        facts.result(step),
        Span(f" · {change}", "quiet") if change else None,
    )


def _reasoning(story: KeySteps, step: Step) -> list[Block]:
    guess, diagnosis = step.hypothesis, step.diagnosis
    said = {
        "Limit": guess.limit,
        "Author's view": step.own_hypothesis,
        "Change": guess.change,
        "Structure": guess.structure,
    }
    entries = {
        "Code": text(sentence(capital(facts.credit(step)))) if step.code else [],
        **{label: quoted(words, 20_000) for label, words in said.items() if words},
        "Predicted": text(time(guess.predicted_ms) if guess.predicted_ms else ""),
        "Runtime": runtime(story.session, step),
        "Outcome": prediction(story.session, step),
        "Diagnosis": sentences(diagnosis.headline, diagnosis.roofline) if diagnosis else [],
    }
    blocks: list[Block] = [Paragraph(body, label) for label, body in entries.items() if body]
    if step.status != "ok" and step.message:
        blocks.append(Listing(_limited(step.message, _LONGEST_ON_PAPER), inset=True))
    return blocks


def _records(story: KeySteps, step: Step, prompt: str, shortened: bool) -> list[Block]:
    changes = "\n".join(facts.diff(story.session.parent_of(step), step))
    code = Listing(_limited(step.code or "", _LONGEST_ON_SCREEN))
    if step.source and (story.is_key(step) or len(story.session.steps) <= _MOST_HIGHLIGHTED):
        code.language = "cpp" if step.source.suffix == ".cu" else "python"
    listings = {
        f"Diff from step {step.parent}": Listing(_limited(changes, _LONGEST_ON_SCREEN), "diff"),
        "Code": code,
        "Prompt, after the shared opening" if shortened else "Prompt": Listing(_limited(prompt, _LONGEST_ON_SCREEN)),
        "Reply": Listing(_limited(step.reply or "", _LONGEST_ON_SCREEN)),
    }
    folds: list[Block] = [Fold(text(name), [listing]) for name, listing in listings.items() if listing.code]
    if profile := counters.full_profile(step):
        folds.append(Fold(text("Profile"), profile))
    return folds
