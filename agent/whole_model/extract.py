"""A model's slow parts, as a folder of problems."""

from pathlib import Path

from agent.client import JudgeClient
from agent.errors import UserError
from agent.export import write_keeping
from agent.whole_model.manifest import MANIFEST, ModelManifest
from agent.whole_model.model_ref import model_ref
from problems.importers import paths
from sandbox.executors.base import OnPhase
from sandbox.models.messages import ExtractAnswer, Extraction, ModelTask


def extract(model: str, directory: Path, judge: JudgeClient, on_phase: OnPhase | None = None) -> Extraction:
    """Write a problem file for each part that is worth a kernel, and the manifest. `model` is a file or `hf:ID`."""
    ref, origin = model_ref(model)
    earlier = _earlier_files(directory)
    answer = ExtractAnswer.model_validate(judge.run_model("extract", ref, ModelTask(origin=origin), on_phase))
    extraction = answer.extraction.model_copy(update={"model": model, "directory": str(directory)})
    for problem in extraction.problems:
        path = directory / f"{Path(problem.name).name}.py"
        problem.path = str(path)
        if path.exists() and path not in earlier:
            raise UserError(f"{path} is in the way of a problem of that name. Give -o an empty folder")
    for path in earlier:  # the user may have edited it
        write_keeping(path, answer.files.get(path.stem, ""))
        path.unlink()
    for problem in extraction.problems:
        write_keeping(Path(problem.path), answer.files[problem.name])
    manifest = ModelManifest(extraction=extraction, model=ref, origin=origin, swaps=answer.swaps)
    write_keeping(directory / MANIFEST, manifest.model_dump_json(indent=1) + "\n", keep=False)
    return extraction


def is_current(model: str, directory: Path) -> bool:
    """Whether `directory` holds all the problems of this very model file."""
    if not (directory / MANIFEST).is_file():
        return False
    manifest = ModelManifest.read(directory)
    is_whole = all((directory / f"{problem.name}.py").is_file() for problem in manifest.extraction.problems)
    return is_whole and not manifest.is_outdated and manifest.model == model_ref(model)[0]


def _earlier_files(directory: Path) -> list[Path]:
    """The problems of an earlier extraction. Any other would be optimised with the new ones, so it is refused."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file. Give -o a folder for the problems")
    problems = ModelManifest.read(directory).extraction.problems if (directory / MANIFEST).exists() else []
    earlier = [path for each in problems if (path := directory / f"{Path(each.name).name}.py").is_file()]
    if others := [path for path in (paths.members(directory) if directory.exists() else []) if path not in earlier]:
        raise UserError(f"{directory} holds other problems, such as {others[0].name}. Give -o an empty folder")
    return earlier
