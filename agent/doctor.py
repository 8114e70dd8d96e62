"""What this machine can do, and the remedy for each thing that it cannot."""

import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agent.client import JudgeClient
from agent.models.spec import KEY_VARIABLES, choose_model
from agent.settings import Settings
from agent.text import size
from problems.spec import ProblemRef
from sandbox.executors.base import ExecutorError
from sandbox.verdict import Environment, Verdict

_ELSEWHERE = "use a GPU elsewhere with --on ssh://HOST, or the course's queue with --on popcorn"
_TOOLS = {
    "triton": "Triton kernels cannot run: pip install triton (Linux only).",
    "nvcc": "CUDA kernels cannot be compiled: install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME.",
    "ncu": "Profiles will have a timeline but no counters: install Nsight Compute, and put ncu on PATH.",
    "compute-sanitizer": "Winners will not be checked for memory errors: install the CUDA toolkit.",
    "tilelang": "Only for --language tilelang: pip install '.[tilelang]' in the checkout.",
}
_NCU_RESTRICTED = (
    "The driver keeps counters for root, so profiles will have none: set the nvidia module's option "
    "NVreg_RestrictProfilingToAdminUsers=0, or ask your administrator to."
)


@dataclass(frozen=True)
class Item:
    name: str
    found: str
    remedy: str | None = None  # None when all is well


def examine(settings: Settings) -> list[Item]:
    """The first item, `judge`, says whether kernels can be judged at all."""
    is_local = (settings.on or "local").strip().lower() == "local"
    verdict = _inspect(settings)
    where = "on this machine" if is_local else f"through --on {settings.on}"
    items = [Item("judge", where) if verdict.status == "ok" else Item("judge", f"not {where}", verdict.message)]
    if verdict.judged_by == "course":
        return [*items, Item("GPU", f"{verdict.device}, run by the course"), *_models(settings)]
    if environment := verdict.environment:
        items += [_gpu(environment, is_local), *_tools(environment, is_local)]
    if is_local:
        items += [*_missing_bytecode(), _isolation()]
    elif environment:
        items.append(Item("isolation", str(environment.isolation)))
    return [*items, *_models(settings)]


def _inspect(settings: Settings) -> Verdict:
    problem = ProblemRef(name="histogram")
    try:
        with JudgeClient(settings) as client:
            verdict = client.inspect(problem, size="small")
            if verdict.status == "unsupported" and verdict.environment is None:
                # An inspection runs no kernel, so the rest of the machine can be described with no isolation.
                verdict.environment = client.inspect(problem, size="small", isolation="none", device=None).environment
            return verdict
    except ExecutorError as error:
        return Verdict(status="harness_error", message=str(error))


def _gpu(environment: Environment, is_local: bool) -> Item:
    torch = environment.versions.get("torch", "?")
    if environment.arch:
        return Item("GPU", f"{environment.device}, {environment.arch}, {size(environment.memory_bytes)}; torch {torch}")
    if is_local and shutil.which("nvidia-smi"):
        remedy = "There is an NVIDIA driver: check `nvidia-smi`, and install a CUDA build of torch that it supports."
    else:
        remedy = f"GPU kernels are compiled and interpreted here, but not timed. To time them, {_ELSEWHERE}."
    return Item("GPU", f"none that torch {torch} can use", remedy)


def _tools(environment: Environment, is_local: bool) -> Iterator[Item]:
    for name, remedy in _TOOLS.items():
        version = environment.versions.get(name)
        if version and name == "ncu" and is_local and _counters_are_restricted():
            yield Item(name, version, _NCU_RESTRICTED)
        else:
            yield Item(name, version) if version else Item(name, "not found", remedy)


def _counters_are_restricted() -> bool:
    try:
        return "RmProfilingAdminOnly: 1" in Path("/proc/driver/nvidia/params").read_text() and os.geteuid() != 0
    except OSError:
        return False


def _missing_bytecode() -> Iterator[Item]:
    """uv and many container images install none, and a runner cannot write it. Only runners import the compiler."""
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        folder = Path(torch.origin).parent
        if not os.path.exists(importlib.util.cache_from_source(folder / "_inductor" / "compile_fx.py")):
            command = shlex.join([sys.executable, "-m", "compileall", "-q", "-j0", str(folder.parent)])
            yield Item("bytecode", "none for torch", f"Every kernel's process starts seconds later. Run: {command}")


def _isolation() -> Item:
    if sys.platform != "linux":
        return Item("isolation", "none, as it needs Linux", f"Kernels do not run here: {_ELSEWHERE}.")
    from sandbox.isolation.levels import obstacle

    first, second = obstacle("bubblewrap"), obstacle("landlock")
    if first is None:
        return Item("isolation", "bubblewrap")
    if second is None:
        return Item("isolation", "Landlock with seccomp", f"It will do. Bubblewrap is stronger, but {first}.")
    remedy = "Install bubblewrap and allow user namespaces, or run kernels unconfined with --isolation none."
    return Item("isolation", f"none (bubblewrap: {first}; Landlock: {second})", remedy)


def _models(settings: Settings) -> Iterator[Item]:
    present = [name for name in KEY_VARIABLES if os.environ.get(name, "").strip()]
    remedy = "Set ANTHROPIC_API_KEY or OPENAI_API_KEY, or use a chat window with --model manual."
    yield Item("keys", f"{' and '.join(present)} set, not tried") if present else Item("keys", "none", remedy)
    yield Item("model", str(choose_model(settings.model, settings.base_url)))
