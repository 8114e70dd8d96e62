"""`agent bench`: each problem's best shipped kernel, measured afresh."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from agent.cli.common import print_json, spinner
from agent.cli.kernels import exit_status
from agent.cli.options import (
    HARNESS,
    CertifyOption,
    Flags,
    JsonOption,
    with_options,
)
from agent.client import JudgeClient
from agent.errors import UserError
from agent.loop.starts import last_rung
from agent.settings import load_settings
from agent.text import duration, pairs, size, times, visible
from agent.views.rows import console, say
from agent.views.verdict import describe_machine
from problems import catalog
from sandbox.executors.base import OnPhase
from sandbox.verdict import CaseResult, Neighbour, Verdict

Results = Sequence[tuple[str, Verdict]]  # each kernel's name, and its verdict

_HEADINGS = (
    "Problem",
    "Kernel",
    "Time",
    "Spread",
    "Rate",
    "Baseline",
    "Worst neighbour",
    "Fastest peer",
    "Floor",
    "Peak memory (peer)",
)
_KEY = (
    "Time is the median, and spread the interquartile range over it. Baseline and peer are their time over the "
    "kernel's. The worst neighbour is the lowest such ratio to the baseline on a few shapes drawn in secret. "
    "Floor is the share reached of the least time that this GPU's measured ceilings allow."
)


@with_options(*HARNESS, without="allow_weak")
def bench(
    flags: Flags,
    problems: Annotated[
        list[str] | None, typer.Argument(metavar="[PROBLEM]...", help="Default: all the built-in problems.")
    ] = None,
    certify: CertifyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure each problem's best shipped kernel, its baseline and its peers afresh."""
    settings, results = load_settings(**flags), []
    specs = [catalog.resolve(name) for name in problems or catalog.builtin_names()]
    with JudgeClient(settings) as client, spinner("starting the judge") as show:
        arch = _architecture(client.inspect(specs[0].ref))
        for spec in specs:
            rung, on_phase = last_rung(spec, arch), partial(_name_phase, show, spec.ref.name)
            name, kernel = (rung.name, rung.source) if rung else ("starter", spec.starter)
            results.append((name, client.run("benchmark", spec.ref, kernel, on_phase, certify=certify)))
    if as_json:
        print_json({"problems": [{"kernel": name} | verdict.as_json() for name, verdict in results]})
    else:
        print_results(results)
    raise typer.Exit(max(exit_status(verdict) for _, verdict in results))


def _name_phase(show: OnPhase, problem: str, phase: str) -> None:
    show(f"{problem}: {phase}")


def _architecture(inspection: Verdict) -> str:
    if inspection.status != "ok" or inspection.environment is None:
        raise UserError(inspection.message)
    if inspection.judged_by != "warplog":
        raise UserError("bench needs a baseline and peers from the same run, which the course's queue does not give")
    if inspection.environment.arch is None:
        raise UserError("bench times GPU kernels, and there is no GPU here. Name a machine with --on ssh://HOST")
    return inspection.environment.arch


def print_results(results: Results) -> None:
    out = console()
    if not out.is_terminal:
        out.width = 240  # a file or a pipe gets whole rows, which are also Markdown
    table = Table(*_HEADINGS, box=box.SIMPLE_HEAD if out.is_terminal else box.MARKDOWN)
    for column in table.columns:
        column.overflow = "fold"
    for kernel, verdict in results:
        for case in verdict.cases:
            worst = _worst_neighbour(verdict) if case is verdict.cases[0] else None
            name = verdict.problem + f", {case.name}" * (len(verdict.cases) > 1)
            table.add_row(*(Text(visible(cell)) for cell in (name, kernel, *_cells(case, worst))))
        if not verdict.cases:
            table.add_row(*(Text(visible(cell)) for cell in (verdict.problem, kernel, verdict.status)))
    out.print(table)
    for line in _footnotes([verdict for _, verdict in results]):
        say(out, line)


def _worst_neighbour(verdict: Verdict) -> Neighbour | None:
    return min((each for each in verdict.neighbours if each.speedup), key=lambda each: each.speedup or 0, default=None)


def _cells(case: CaseResult, worst: Neighbour | None) -> tuple[str, ...]:
    timing, floor, peer = case.timing, case.roofline, case.peers.get(case.fastest_peer or "")
    by_bytes = not case.tflops or (floor is not None and floor.bound == "memory")
    return (
        duration(case.time_ms),
        f"{timing.spread:.1%}" if timing else "-",
        f"{case.gbps or 0:,.0f} GB/s" if by_bytes else f"{case.tflops:.3g} TFLOP/s",
        times(case.speedup.value if case.speedup else None),
        times(worst.speedup) + " (cliff)" * worst.cliff if worst else "-",
        f"{times(case.peer_ratio.value)} {case.fastest_peer}" if case.peer_ratio else "-",
        f"{floor.share:.0%}" + " (estimate)" * floor.estimated if floor else "-",
        f"{size(timing.peak_bytes if timing else None)} ({size(peer.peak_bytes if peer else None)})",
    )


def _footnotes(verdicts: Sequence[Verdict]) -> Iterator[str]:
    for verdict in verdicts:
        facts = [verdict.message] * bool(verdict.message) + verdict.notes
        if verdict.cases and (families := verdict.cases[0].family_ms):
            facts.append("on other inputs: " + ", ".join(f"{name} {duration(ms)}" for name, ms in families.items()))
        if worst := _worst_neighbour(verdict):
            facts.append(f"the worst neighbour is {pairs(worst.params)}")
        facts += [f"a cliff at {pairs(each.params)}" for each in verdict.neighbours if each.cliff and each is not worst]
        if verdict.gate_passed is not None:
            facts.append(f"the {verdict.gate:g}x gate is {'passed' if verdict.gate_passed else 'missed'}")
        if verdict.time_ms is not None and not verdict.timing_verified:
            facts.append("no second clock verified this time (--certify tries ncu)")
        if facts:
            yield f"{verdict.problem}: {'; '.join(facts)}"
    timed = next((verdict for verdict in verdicts if verdict.cases), None)
    if timed and timed.environment:
        marks = f"{timed.size} size" + ", published check only" * (timed.check == "published")
        yield f"\n{timed.device}, {marks}; {describe_machine(timed.environment)}."
        yield f"{_KEY} {timed.method}"
