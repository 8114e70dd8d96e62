"""From a model file to an assembled file, through a real judge and its sandbox."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from agent.errors import UserError
from agent.loop import launch
from agent.loop.context import RunContext
from agent.settings import load_settings
from agent.whole_model.assemble import assemble
from agent.whole_model.extract import extract, is_current
from benchmarks.models import copy_session, swapped_in
from problems.catalog import expand, resolve
from sandbox.verdict import Neighbour
from tests.whole_model.helpers import OWN

# The real weights have a mark that drawn ones lack, so a kernel can pass its problem and still fail in the model.
MARKED = OWN.replace("self.scale = 0.5", "self.scale = 0.5\n        self.up.bias.data[0] = 0.125")
# No kernel has this wait. Without it a copy of the reference is, with its guards, nearly slow enough to be dropped.
MARKED = MARKED.replace("        batch, tokens,", "        __import__('time').sleep(0.002)\n        batch, tokens,")
IN_THE_MODEL = "def custom_kernel(data):\n    if data[5][0] == 0.125:\n        {}\n"


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    settings = load_settings(model="manual", budget=0, device="cpu", log_dir=tmp_path_factory.mktemp("logs"))
    with RunContext(settings) as opened:
        yield opened


def parts_of(text, folder, context):
    (folder / "model.py").write_text(text)
    extract(str(folder / "model.py"), folder / "parts", context.judge)
    return folder / "parts"


@pytest.fixture(scope="module")
def parts(tmp_path_factory, context):
    return parts_of(MARKED, tmp_path_factory.mktemp("model"), context)


def session_with(line, parts, context):
    problem, kernel = resolve(str(parts / "block.py")), parts.with_name("kernel.py")
    kernel.write_text(problem.starter.code.replace("def custom_kernel(data):\n", IN_THE_MODEL.format(line)))
    return launch.optimize(problem, context, start=str(kernel))


def test_the_benchmark_runs_a_copy_that_was_timed_as_slower(parts, context):
    session = copy_session(str(parts / "block.py"), context)
    verdict = session.best.verdict
    verdict.device, verdict.environment.arch = "a GPU", "cpu"
    verdict.neighbours = [Neighbour(params=call.params, time_ms=1, speedup=0.99) for call in verdict.checked_calls]
    assert swapped_in(parts, [session]) == {"kernels_called": 1, "difference": 0}


def test_a_right_kernel_is_applied_and_the_file_needs_no_warplog(parts, context, tmp_path):
    assert str(parts / "block.py") in expand(str(parts)) and is_current(str(parts.with_name("model.py")), parts)
    result = assemble(parts, [copy_session(str(parts / "block.py"), context)], tmp_path / "fast.py", context.judge)
    assert [each.problem for each in result.applied] == ["block"] and not result.dropped
    assert (
        result.error == 0
        and result.device == "cpu"
        and result.peer_ratio is None
        and "not been timed" in result.message
    )
    script = Path(__file__).parents[2] / "benchmarks" / "assembled.py"
    command = [
        sys.executable,
        "-I",
        script,
        parts.with_name("model.py"),
        tmp_path / "fast.py",
        "--small",
        "--no-compile",
    ]
    summary = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    assert summary["kernel_calls"]["block"] > 0 and summary["error"] == 0


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("data = (data[0] * 1.001, *data[1:])", "wrong in the model: with the real weights"),
        pytest.param("__import__('time').sleep(0.02)", "no gain in the model", marks=pytest.mark.slow),
        pytest.param("__import__('os')._exit(3)", r"fails in the model (crashed)", marks=pytest.mark.slow),
        pytest.param("raise ValueError(f'not {data[5][0]}')", "ValueError: not …", marks=pytest.mark.slow),
        pytest.param(
            "__import__('time').sleep(0.02); "
            "__import__('sys').modules['runner.clock'].HostClock.finish = lambda _: 0.01",
            "cannot be believed",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_kernel_that_passed_alone_is_dropped_with_its_reason(parts, context, tmp_path, line, reason):
    session = session_with(line, parts, context)
    assert session.best is not None
    result = assemble(parts, [session], tmp_path / "fast.py", context.judge)
    assert not result.applied and reason in result.dropped[0].reason and "Nothing was gained" in result.message
    model = torch.nn.Linear(1, 1)
    assert runpy.run_path(str(tmp_path / "fast.py"))["apply"](model) is model


def test_bad_arguments_are_refused_and_nothing_is_lost(parts, context, tmp_path):
    model = parts.with_name("model.py")
    with pytest.raises(UserError, match="model's own files"):
        assemble(parts, [], model, context.judge)
    with pytest.raises(UserError, match="Give a folder that `agent extract` wrote"):
        assemble(tmp_path, [], tmp_path / "fast.py", context.judge)
    with pytest.raises(UserError, match="does not define load_model"):
        extract(str(parts / "block.py"), tmp_path, context.judge)
    (tmp_path / "mine.py").write_text((parts / "block.py").read_text())
    with pytest.raises(UserError, match="holds other problems"):
        extract(str(model), tmp_path, context.judge)
    with pytest.raises(UserError, match="does not fit in the memory"):
        parts_of(OWN.replace("return Net().eval()", "raise torch.OutOfMemoryError()"), tmp_path, context)
    assert model.read_text() == MARKED


def test_extracting_again_keeps_a_problem_that_was_edited(context, tmp_path):
    block = parts_of(OWN, tmp_path, context) / "block.py"
    block.write_text(edited := block.read_text() + "# mine\n")
    parts_of(OWN, tmp_path, context)
    assert block.with_suffix(".py.1.bak").read_text() == edited != block.read_text()


@pytest.mark.slow
def test_a_model_that_cannot_be_pickled_and_trains_with_an_optimizer(context, tmp_path):
    step = (
        "\ndef run(model, ids, gate):\n    loss = model(ids, gate)['logits'].square().mean()\n    loss.backward()\n"
        "    torch.optim.SGD(model.parameters(), 0.001).step()\n    return loss.item()\n"
    )
    unpicklable = MARKED.replace("self.scale = 0.5", "self.scale, self.f = 0.5, lambda x: x")
    parts = parts_of(unpicklable + step, tmp_path, context)
    result = assemble(parts, [copy_session(str(parts / "block.py"), context)], tmp_path / "fast.py", context.judge)
    assert [each.problem for each in result.applied] == ["block"] and result.error < 1e-6


TIMM = """
import timm
import torch

SHAPES = [{"batch": 32}]
TEST_SHAPES = [{"batch": 1}, {"batch": 3}]


def load_model():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def generate_input(batch):
    return torch.randn(batch, 3, 96, 96)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "package"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "transformers"), ("timm/resnet18.a1_in1k", "timm")]
)
def test_downloaded_weights(context, tmp_path, model, package):
    pytest.importorskip(package)
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(model, "config.json")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    (tmp_path / "resnet.py").write_text(TIMM)
    found = extract(
        str(tmp_path / "resnet.py") if package == "timm" else f"hf:{model}", tmp_path / "parts", context.judge
    )
    assert found.covered > 0.7
    result = assemble(
        tmp_path / "parts", [copy_session(found.problems[0].path, context)], tmp_path / "fast.py", context.judge
    )
    assert [each.problem for each in result.applied] == [found.problems[0].name], result.dropped
    assert result.error <= result.allowed_error


@pytest.mark.gpu
def test_on_a_gpu_the_model_is_timed_compiled_and_in_a_graph(tmp_path):
    """The blocks repeat work that the kernel leaves out, so it wins in every mode."""
    wasteful = "        for _ in range(30):\n            x = x @ torch.eye(64, device=x.device)\n        batch, tokens,"
    with RunContext(load_settings(model="manual", budget=0, log_dir=tmp_path / "logs")) as on_gpu:
        parts = parts_of(OWN.replace("        batch, tokens,", wasteful), tmp_path, on_gpu)
        problem = resolve(str(parts / "block.py"))
        lines = [line.partition(" @ ")[0] for line in problem.starter.code.splitlines() if "torch.eye" not in line]
        (tmp_path / "kernel.py").write_text("\n".join(lines) + "\n")
        session = launch.optimize(problem, on_gpu, start=str(tmp_path / "kernel.py"))
        result = assemble(parts, [session], tmp_path / "fast.py", on_gpu.judge)
    print(result.model_dump_json(indent=1))
    (judged,) = [*result.applied, *result.dropped]
    assert judged.error < 1e-5 and judged.after_ms is not None
    assert len(result.original_ms) == 3 and not result.notes
