"""The report on a whole model, in reading order."""

from pathlib import Path

from agent.accelerate.state import ModelRun
from agent.report import appendix, model_time, opening
from agent.report.cautions import cautions
from agent.report.document import (
    Block,
    Document,
    Heading,
    Notice,
    Paragraph,
    Span,
    Table,
    Tile,
    Tiles,
    Words,
    sentences,
    text,
)
from agent.report.part_steps import step_table
from agent.report.part_stopping import why_stopped
from agent.report.selection import KeySteps
from agent.report.wording import cut, listed, micro, models_named, percent, ratio, sentence, time
from agent.text import count, pairs
from agent.views.words import usage
from sandbox.models.messages import Assembly, Extraction

_MOST_MODULES = 4  # named for one part


def compose_model(run: ModelRun, stories: list[KeySteps], *, every_step: bool) -> Document:
    """`stories` are the sessions of the run's parts. With `every_step`, each step's full record comes last."""
    extraction, assembly = run.record.extraction, run.record.assembly
    assert extraction is not None
    anchors = {story.name: f"part{story.number}" for story in stories}
    blocks: list[Block | None] = [
        *_cautions(run, extraction),
        *cautions(stories, without={"unfinished", "cut short", "cpu", "small"}),
        _tiles(assembly) if assembly else None,
        Paragraph(sentences(*_summary(run, extraction))),
        Heading(1, text("Where the time went"), anchor="time"),
        model_time.chart(run),
        model_time.table(run, anchors),
        model_time.sides(run),
        *_left_out(run, extraction),
        *(_accuracy(assembly) if assembly else ()),
    ]
    if stories:
        blocks.append(Heading(1, text("Each part's session"), anchor="sessions"))
    for story in stories:
        blocks += _session(run, story, anchors[story.name])
    if every_step and stories:
        blocks.append(Heading(1, text("Every step"), anchor="journal"))
        for story in stories:
            blocks += [Heading(2, text(cut(story.name, 60))), *appendix.journal(story)]
    title = f"Accelerating {cut(Path(extraction.model).name, 60)}"
    byline = text(Span(f"Made by Warplog from the run {run.folder.resolve().name}", "quiet"))
    return Document("Warplog report", title, byline, [block for block in blocks if block])


def _cautions(run: ModelRun, extraction: Extraction) -> list[Block]:
    found = {}
    if run.record.assembly is None:
        found["Not assembled."] = "The work is paused, running or cut short, so the whole model was not measured."
    if (run.record.assembly or extraction).device == "cpu":
        found["No GPU."] = "Shares and times here are a CPU's, and say nothing of a GPU."
    if extraction.size == "small":
        found["Small size."] = "The model ran on its test shapes, not on its full ones."
    return [Notice(sentences(Span(lead, "strong"), words)) for lead, words in found.items()]


def _tiles(assembly: Assembly) -> Tiles:
    shown = []
    if assembly.device != "cpu" and assembly.time_ms:
        shown.append((time(assembly.time_ms), f"one step, {assembly.mode}"))
        shown += [(ratio(assembly.speedup), "against eager")] if assembly.speedup else []
        if assembly.peer_ratio and assembly.fastest_peer != "eager":
            shown.append((ratio(assembly.peer_ratio), f"against {cut(str(assembly.fastest_peer), 70)}"))
    else:
        shown.append(
            (str(len(assembly.applied)), "kernel applied" if len(assembly.applied) == 1 else "kernels applied")
        )
    shown += [(_error(assembly.error), "end-to-end error")] if assembly.applied else []
    return Tiles([Tile(text(value), text(label)) for value, label in shown])


def _summary(run: ModelRun, extraction: Extraction) -> list[Words]:
    where = "the CPU" if extraction.device == "cpu" else extraction.device
    step = "training step" if extraction.training else "step"
    shape = f" ({cut(pairs(extraction.shape), 200)})" if extraction.shape else ""
    names = dict.fromkeys(each.shown_model_name for each in run.sessions if each.used_model)
    assembly = run.record.assembly
    return [
        f"One {step} of the model{shape} was profiled on {where}.",
        f"{percent(extraction.covered)} of its time was extracted, as {count(len(run.parts), 'part')}.",
        f"The work took {count(run.budget_used, 'step')} by {cut(models_named(names), 200)} ({usage(run.spends)})."
        if names
        else "No language model was used.",
        sentence(cut(run.stop.message, 800)) if run.stop else None,
        micro(sentence(assembly.message)) if assembly else None,
    ]


def _left_out(run: ModelRun, extraction: Extraction) -> list[Block]:
    assembly = run.record.assembly
    found = [(each.problem, each.share, "Kernel dropped", each.reason) for each in assembly.dropped] if assembly else []
    found += [(part.name, part.share, "Skipped", part.refusal) for part in run.parts if part.refusal]
    found += [(each.kind, each.share, "Not extracted", each.reason) for each in extraction.skipped]
    rows = [[cut(name, 50), percent(share), what, micro(sentence(cut(why, 600)))] for name, share, what, why in found]
    body = (
        Table.of(["Part", "Share", "What", "Why"], rows, "lrlw")
        if rows
        else Paragraph(text("Nothing was dropped or left out."))
    )
    notes = dict.fromkeys([*extraction.notes, *(assembly.notes if assembly else ())])
    remarks = [Paragraph(text(micro(sentence(cut(note, 600)))), "Note") for note in notes]
    return [*remarks, Heading(1, text("What was dropped, and why"), anchor="dropped"), body]


def _accuracy(assembly: Assembly) -> list[Block]:
    heading = Heading(1, text("End-to-end error"), anchor="error")
    if not assembly.applied:
        return [heading, Paragraph(text("No kernel was applied, so the assembled model is the original."))]
    allowed = f", where {_error(assembly.allowed_error)} is allowed" if assembly.allowed_error else ""
    words = (
        "The assembled model and the original ran on the same inputs, with the model's own weights. The largest "
        f"relative L2 difference of an output is {_error(assembly.error)}{allowed}."
    )
    rows = [[cut(kernel.problem, 50), str(kernel.step), _error(kernel.error)] for kernel in assembly.applied]
    each = Table.of(["Part", "Step", "Error"], rows, "wrr", "The whole model's error with one kernel at a time.")
    return [heading, Paragraph(text(words)), *([each] if rows[1:] else [])]


def _session(run: ModelRun, story: KeySteps, anchor: str) -> list[Block]:
    part = next(part for part in run.parts if part.session is story.session)
    modules = [name or "the model itself" for name in part.problem.modules]
    more = [f"{len(modules) - _MOST_MODULES} more"] if modules[_MOST_MODULES:] else []
    return [
        Heading(2, text(cut(story.name, 60)), text(f"{percent(part.share)} of the step"), anchor),
        Paragraph(text(cut(listed([*modules[:_MOST_MODULES], *more]), 400)), "Modules"),
        Paragraph(text(Span(story.session.name, "code")), "Session"),
        *opening.result(story),
        *([step_table(story, story.session.steps, "Every step, in order.")] if story.session.steps else []),
        *why_stopped(story)[:1],
    ]


def _error(value: float | None) -> str:
    return "–" if value is None else f"{value:.1e}" if value else "0"
