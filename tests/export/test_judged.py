"""From a real judge's verdict to an export."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close

from agent.export import export_source
from problems.spec import Source
from sandbox.executors.pipe import local_executor
from sandbox.job import Job, Options
from tests.export import test_training
from tests.export.helpers import RMS, imported, spec_of

TRITON = """
import torch
import triton
import triton.language as tl

@triton.jit
def normalise(X, W, Y, n, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * n + columns, columns < n, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / n + eps) * tl.load(W + columns, columns < n, 0.0)
    tl.store(Y + row * n + columns, y, columns < n)

def custom_kernel(data):
    x, w, eps = data
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    normalise[(len(x),)](x, w, y, x.shape[1], eps, triton.next_power_of_2(x.shape[1]))
    return y
"""


@pytest.fixture(scope="module")
def judged():
    def export(problem, code, **options):
        spec = spec_of(problem)
        kernel = Source(code=code) if code else spec.starter
        options = Options(device="cpu", **options)
        verdict = executor.run(Job(mode="test", problem=spec.ref, kernel=kernel, options=options))
        assert verdict.status == "ok", verdict.message
        assert not verdict.output  # a notice of Triton's own is not the kernel's print
        text = export_source(kernel, spec, verdict).text
        assert "generate_input" not in text
        return text

    with closing(local_executor()) as executor:
        yield export


@pytest.mark.slow
def test_a_triton_kernel_that_ignores_strides(judged, tmp_path):
    """In a process of its own, since Triton chooses its interpreter once."""
    pytest.importorskip("triton")
    (tmp_path / "fast.py").write_text(judged(RMS, TRITON))
    script = """
import torch, fast
for x in torch.randn(8, 9).t(), torch.randn(2, 30)[:, 1:25]:
    torch.testing.assert_close(fast.rms(x, x[0]), fast.OPERATOR.problem.rms(x, x[0]))
fast.rms(torch.ones(5, 16), torch.ones(16))
"""
    done = subprocess.run(
        [sys.executable, "-E", "-c", script],
        cwd=tmp_path,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert "cannot use its kernel: x is float32[5, 16]" in done.stderr


def test_a_kernel_with_its_own_backward(judged):
    fast = imported(judged(test_training.PROBLEM, test_training.KERNEL, size="full"))
    test_training.agree(fast, test_training.two_layers(fast.gate), test_training.inputs(7))
    assert fast.CALLS.count("backward") == 2


def test_a_reference_that_looks_at_values_compiles_at_a_checked_shape(judged):
    problem = """
import torch
def reference(x, lengths):
    return torch.stack([x[: n + 1].sum(0) for n in lengths.tolist()])
def generate_input():
    return torch.randn(8, 16), torch.randint(8, (3,))
"""
    fast, given = imported(judged(problem, None)), (torch.randn(8, 16), torch.tensor([2, 0, 5]))
    ours = torch.compile(fast.reference, backend="aot_eager", fullgraph=True)(*given)
    assert_close(ours, fast.OPERATOR.problem.reference(*given))


def test_a_kernel_that_saves_in_one_buffer_for_all_layers_is_wrong(judged):
    with pytest.raises(AssertionError, match="grad"):
        judged(test_training.PROBLEM, test_training.SHARING)


SCALE = """
import torch
def scale(x, w):
    return x * w
reference = scale
def generate_input(rows):
    return torch.randn(rows, 8), torch.randn(8)
SHAPES = [{"rows": 16}]
TEST_SHAPES = [{"rows": 3}]
GRADIENTS = ["x", "w"]
"""
SCALE_KERNEL = """
import torch
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, upstream):
        x, w = ctx.saved_tensors
        by_weight = (upstream * x).sum(0)
        return upstream.mul_(w), by_weight

def custom_kernel(data):
    return Scale.apply(*data)
"""


def test_an_overwritten_gradient_is_copied_though_the_first_pass_leaves_it_as_it_was(judged):
    fast = imported(judged(SCALE, SCALE_KERNEL))
    for value in (1.0, 2.0):
        x, skip, upstream = torch.randn(3, 3, 8)
        weight = torch.full((8,), value, requires_grad=True)
        (skip.requires_grad_() * 1 + fast.scale(x.requires_grad_(), weight)).backward(upstream.clone())
        assert_close((skip.grad, x.grad), (upstream, upstream * value))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(upstream * x).sum(0)", "(upstream * x).sum(0) * ctx.needs_input_grad[0]"),
        ("Scale.apply(*data)", "Scale.apply(*data) if torch.is_grad_enabled() else data[0] + data[1]"),
    ],
)
def test_a_kernel_is_checked_with_frozen_arguments_and_with_no_gradient(judged, right, wrong):
    with pytest.raises(AssertionError, match="as with frozen weights"):
        judged(SCALE, SCALE_KERNEL.replace(right, wrong))


def test_a_training_problem_may_return_a_named_tuple_of_its_own(judged):
    problem = SCALE.replace("return x * w", "return Pair(x * w, x + w)")
    fast = imported(judged(f"import collections\nPair = collections.namedtuple('Pair', 'y z')\n{problem}", None))
    assert_close(fast.scale(torch.ones(3, 8), torch.ones(8)).z, torch.full((3, 8), 2.0))


def test_a_flag_that_the_judge_never_saw_set_is_not_frozen_by_torch_compile(judged, lenient):
    fast = imported(judged(RMS.replace("+ eps) * w", "+ eps) * w, bool(x.isnan().any())"), None))
    with pytest.warns(UserWarning, match="depends on the tensors' values"):
        assert torch.compile(fast.rms, backend="aot_eager")(torch.full((9, 8), torch.nan), torch.ones(8))[1] is True


def test_a_size_in_the_result_does_not_keep_the_kernel_from_being_compiled(judged):
    fast = imported(judged(RMS.replace("+ eps) * w", "+ eps) * w, x.shape[1]"), None))
    assert torch.compile(fast.rms, backend="aot_eager", fullgraph=True)(torch.ones(9, 8), torch.ones(8))[1] == 8


def test_a_count_in_the_result_is_not_frozen_by_torch_compile(judged, lenient):
    fast = imported(judged(RMS.replace("+ eps) * w", "+ eps) * w, int((x > 1).sum())"), None))
    x, w = torch.full((9, 8), 2.0), torch.ones(8)
    compiled = torch.compile(fast.rms, backend="aot_eager")
    with pytest.warns(UserWarning, match="depends on the tensors' values"):
        assert [fast.rms(x, w)[1], compiled(x, w)[1], compiled(-x, w)[1]] == [72, 72, 0]
