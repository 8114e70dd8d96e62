"""Extract and assemble, unchanged, on several architectures: how much of each step becomes problems.

    python benchmarks/models.py [NAME...] [--extract-only] [--keep DIR]

Each problem gets a session whose kernel is a copy of its reference, so no speed-up is to be had, and on a GPU assemble
drops it as no gain. All the kernels are then swapped into the model here, which must use each one and keep its outputs.
It prints one line an architecture, and a JSON summary last.
"""

import argparse
import contextlib
import copy
import json
import runpy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from agent.errors import UserError
from agent.export import assembled_file, export_source
from agent.loop import launch
from agent.loop.context import RunContext
from agent.settings import load_settings
from agent.whole_model.assemble import assemble
from agent.whole_model.extract import extract
from agent.whole_model.manifest import ModelManifest
from agent.worklog import Session
from benchmarks.architectures import ARCHITECTURES
from problems.catalog import resolve
from sandbox.models.model_file import ModelFile
from sandbox.models.original import difference
from sandbox.runner.model_step import step_outputs


def copy_session(path: str, context: RunContext) -> Session:
    problem, kernel = resolve(path), Path(path).parent.with_name("kernel.py")
    kernel.write_text(f"# A copy of the reference.\n{problem.starter.code}")
    session = launch.optimize(problem, context, start=str(kernel))
    if (copied := session.steps[0]).status != "ok":
        raise UserError(f"the copy of {problem.ref.name}'s reference is {copied.status}: {copied.message}")
    return session


def swapped_in(parts: Path, sessions: list[Session]) -> dict[str, Any]:
    """Apply every kernel in this process, whatever assemble made of it."""
    manifest, text = ModelManifest.read(parts), assembled_file.frame()
    for session in sessions:
        if (best := session.best) and best.verdict and best.source:
            name = session.problem.ref.name
            untimed = best.verdict.model_copy(update={"cases": [], "neighbours": []})  # so no shape is marked `slower`
            export = export_source(best.source, session.problem, untimed)
            text += assembled_file.block(name, manifest.swaps[name], export.text, untimed)
    (path := parts.with_name("all_kernels.py")).write_text(text)
    found, fast = manifest.extraction, runpy.run_path(str(path))
    file = ModelFile(
        manifest.model, manifest.origin, torch.device("cpu" if found.device == "cpu" else "cuda"), found.size
    )
    inputs, keys, outputs = file.inputs(file.shapes[0], 1), list(file.model.state_dict()), []
    for change in (fast["remove"], fast["apply"]):
        result = file.step(copy.deepcopy(inputs), change(file.model))
        outputs.append(step_outputs(result, [], dict(file.model.named_parameters()), set(), file.device))
    assert list(file.model.state_dict()) == keys and outputs[0].keys() == outputs[1].keys()
    return {
        "kernels_called": len(+fast["CALLS"]),
        "difference": max(difference(outputs[1][name], right) for name, right in outputs[0].items()),
    }


def measure(name: str, folder: Path, context: RunContext, *, extract_only: bool) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    (model := folder / "model.py").write_text(ARCHITECTURES[name])
    found = extract(str(model), folder / "parts", context.judge)
    row = {"device": found.device, "covered": round(found.covered, 3), "problems": len(found.problems)}
    if extract_only:
        return row
    sessions = [copy_session(problem.path, context) for problem in found.problems]
    result = assemble(folder / "parts", sessions, folder / "fast.py", context.judge)
    row |= {"applied": len(result.applied), "dropped": {each.problem: each.reason for each in result.dropped}}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs the reference, not its kernel")
        return row | swapped_in(folder / "parts", sessions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--extract-only", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the problems, sessions and assembled files")
    arguments, rows = parser.parse_args(), {}
    with contextlib.ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = stack.enter_context(RunContext(load_settings(model="manual", budget=0, log_dir=folder / "logs")))
        for name in arguments.names or ARCHITECTURES:
            try:
                rows[name] = measure(name, folder / name, context, extract_only=arguments.extract_only)
            except UserError as error:
                rows[name] = {"error": str(error)}
            print(f"{name:16}", "  ".join(f"{key} {value}" for key, value in rows[name].items()), flush=True)
    print(json.dumps(rows))
    raise SystemExit(any(_has_failed(row) for row in rows.values()))


def _has_failed(row: dict[str, Any]) -> bool:
    return (
        "error" in row
        or row.get("kernels_called", row["problems"]) < row["problems"]
        or row.get("difference", 0) > 1e-4
    )


if __name__ == "__main__":
    main()
