"""The best kernel of each session, put back into its model."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from agent.client import JudgeClient
from agent.errors import UserError
from agent.export import assembled_file, export_step, write_keeping
from agent.text import duration, times
from agent.whole_model.kernel_choice import chosen_kernel
from agent.whole_model.manifest import ModelManifest
from agent.whole_model.model_ref import model_ref
from agent.worklog import Session, Step
from problems.importers import small_file
from problems.importers.bundle import entry_script
from problems.spec import ProblemError, ProblemRef
from sandbox.executors.base import OnPhase
from sandbox.models.messages import AppliedKernel, Assembly, DroppedKernel, ModelTask


def assemble(
    directory: Path, sessions: Sequence[Session], output: Path, judge: JudgeClient, on_phase: OnPhase | None = None
) -> Assembly:
    """Check and time the kernels inside the model that `directory` came from, and write those that help to `output`."""
    manifest = ModelManifest.read(directory)
    problems = {problem.name: problem for problem in manifest.extraction.problems}
    own = [*_files_of(manifest.model, manifest.origin), *(directory / f"{name}.py" for name in problems)]
    _refuse_output(output, own)
    kernels: dict[str, AppliedKernel] = {}
    blocks, dropped = {}, []
    for session in sorted(sessions, key=lambda each: (each.device == "cpu", _time_of(each))):
        name, step = session.problem.ref.name, _kernel_step(session)
        if name not in problems:
            known = ", ".join(problems) or "none"
            raise UserError(f"{session.name} is a session on {name}, which is not a problem of {directory} ({known})")
        kernel = AppliedKernel(
            problem=name, modules=problems[name].modules, share=problems[name].share, session=session.name,
            step=step.index if step else None,
        )  # fmt: skip
        if step is None or step.verdict is None:
            reason = "no step of its session is both correct and better than the reference"
        elif name in kernels:
            reason = f"{kernels[name].session} has a kernel for the same problem that is no slower"
        elif small_file.parameters(entry_script(session.problem.ref)) != manifest.swaps[name]["arguments"]:
            reason = f"its session was on another version of {name}.py, with other arguments"
        else:
            export = export_step(session, step).text
            kernels[name], blocks[name] = kernel, assembled_file.block(name, manifest.swaps[name], export, step.verdict)
            continue
        dropped.append(DroppedKernel(**kernel.model_dump(), reason=reason))

    task = ModelTask(origin=manifest.origin, frame=assembled_file.frame(), blocks=blocks)
    result = Assembly.model_validate(judge.run_model("assemble", manifest.model, task, on_phase))
    for each in (*result.applied, *result.dropped):
        _complete(each, kernels[each.problem])
    result.dropped += dropped
    if manifest.is_outdated:
        result.notes.append("An earlier version extracted this model, so fewer settings are guarded: extract it again.")
    with contextlib.suppress(UserError, ProblemError):  # the folder may have been moved to another machine
        if manifest.origin and model_ref(manifest.origin)[0] != manifest.model:
            result.notes.append("The model file has changed. The one that was extracted was used: extract it again.")
    backup = write_keeping(output, task.frame + "".join(blocks[each.problem] for each in result.applied))
    result.model, result.path, result.backup = manifest.extraction.model, str(output), str(backup) if backup else None
    result.message = _message(result)
    return result


def check_output(output: Path, model: str) -> None:
    """Refuse a place for the assembled file that is no Python file, or is one of the model's own."""
    ref, origin = model_ref(model)
    _refuse_output(output, _files_of(ref, origin))


def _files_of(model: ProblemRef, origin: str) -> list[Path]:
    return [Path(origin).parent / name for name in model.files] if origin else []


def _refuse_output(output: Path, taken: list[Path]) -> None:
    if output.suffix.lower() != ".py" or output.is_dir():
        raise UserError(f"an assembled model is a Python file: give -o a name that ends in .py, not {output}")
    if output.resolve() in [path.resolve() for path in taken]:
        raise UserError(f"{output} is one of the model's own files or problems. Give -o another name")


def _kernel_step(session: Session) -> Step | None:
    step = chosen_kernel(session)
    return step if step and step.verdict and step.verdict.checked_calls else None


def _time_of(session: Session) -> float:
    step = _kernel_step(session)
    return (step and step.time_ms) or float("inf")


def _complete(judged: AppliedKernel, known: AppliedKernel) -> None:
    """The judge gives the eager step's time without and with the kernel, which become those of the part."""
    judged.modules, judged.share, judged.session, judged.step = known.modules, known.share, known.session, known.step
    if judged.before_ms is not None and judged.after_ms is not None:
        saved, judged.before_ms = judged.before_ms - judged.after_ms, known.share * judged.before_ms
        judged.after_ms = max(0.0, judged.before_ms - saved)


def _message(result: Assembly) -> str:
    if not result.applied:
        return f"Nothing was gained: no kernel is applied, and {result.path} leaves the model as it is."
    count = f"{len(result.applied)} kernel{'s' * (len(result.applied) > 1)}"
    if result.device == "cpu" or not (result.time_ms and result.speedup):
        return f"With {count}, the model is right on a CPU at the {result.size} size. It has not been timed on a GPU."
    peer = f", and {times(result.peer_ratio)} as fast as {result.fastest_peer}" if result.peer_ratio else ""
    peer = "" if result.fastest_peer == "eager" else peer
    step = f"a step takes {duration(result.time_ms)} on {result.device}"
    return f"With {count}, {step}: {times(result.speedup)} as fast as eager{peer}."
