"""An export is an operator of torch.library."""

import pytest
import torch
from torch.testing import assert_close

from tests.export.helpers import RMS, RMS_KERNEL, load
from tests.export.test_guards import IN_PLACE, IN_PLACE_KERNEL

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_checked_and_unchecked_sizes(backend, lenient):
    fast = load(RMS, RMS_KERNEL)
    compiled = torch.compile(lambda x, w: fast.rms(x.t(), w) + 1, backend=backend, fullgraph=True, dynamic=True)
    with pytest.warns(UserWarning, match="runs the reference"):
        for width in (16, 12):
            given = torch.randn(width, 5, requires_grad=True), torch.randn(width, requires_grad=True)
            ours, theirs = compiled(*given), fast.OPERATOR.problem.rms(given[0].t(), given[1]) + 1
            assert_close(ours, theirs)
            assert_close(torch.autograd.grad(ours.sum(), given), torch.autograd.grad(theirs.sum(), given))
    assert fast.CALLS == [(5, 16)]


def test_opcheck():
    x = torch.randn(8, 4)
    for fast, data in [
        (load(RMS, RMS_KERNEL), (torch.randn(9, 8, requires_grad=True), torch.randn(8), 1e-6)),
        (load(IN_PLACE, IN_PLACE_KERNEL), (x, x + 1)),
    ]:
        assert set(fast.OPERATOR.opcheck(data).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_output_argument_is_written(backend):
    x, out = torch.randn(8, 4), torch.zeros(4, 8).t()
    result = torch.compile(load(IN_PLACE, IN_PLACE_KERNEL).reference, backend=backend, fullgraph=True)(x, out)
    assert_close((out, *result), (x.flip(0), x.flip(0), x.sum()))


def test_nested_arguments_and_results():
    problem = """
import torch
def reference(pair, named, dtype, nothing, word):
    return {"z": (pair[0] * pair[1]).to(dtype), "a": [named["w"] + 1, word], "rows": len(pair[0])}
def generate_input():
    return [torch.randn(3), 2], {"w": torch.randn(2)}, torch.float64, None, "it's"
"""
    kernel = "custom_kernel = lambda d: {'a': [d[1]['w'] + 1, d[4]], 'rows': 3, 'z': (d[0][0] * d[0][1]).to(d[2])}"
    fast = load(problem, kernel)
    given = [torch.randn(3), 2], {"w": torch.randn(2)}, torch.float64, None, "it's"
    ours = torch.compile(fast.reference, backend="aot_eager", fullgraph=True)(*given)
    assert repr(ours) == repr(fast.OPERATOR.problem.reference(*given))


def test_a_reference_that_looks_at_values_compiles_once_its_result_is_known():
    problem = """
import torch
def reference(x, lengths):
    return torch.stack([x[:n].sum() if n else x[0] * 0 for n in lengths.tolist()])
def generate_input():
    return torch.randn(8), torch.randint(8, (3,))
"""
    fast, given = load(problem), (torch.randn(8), torch.tensor([2, 0, 5]))
    with pytest.raises(Exception, match="Call it once"):
        torch.compile(fast.reference, backend="aot_eager", fullgraph=True)(*given)
    torch.compiler.reset()
    assert_close(fast.reference(*given), torch.compile(fast.reference, backend="aot_eager", fullgraph=True)(*given))


def test_autocast(lenient):
    fast, given = load(RMS.replace("* w\n", "@ w.diag()\n"), RMS_KERNEL), (torch.randn(9, 8), torch.randn(8))
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        ours = torch.compile(fast.rms, backend="aot_eager", fullgraph=True)(*given)
        assert_close(ours, fast.OPERATOR.problem.rms(*given))


def test_torch_export_keeps_the_operator():
    fast, given = load(RMS, RMS_KERNEL), (torch.randn(9, 8), torch.randn(8))

    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return fast.rms(x, w)

    program = torch.export.export(Layer(), given)
    assert "warplog.rms_" in str(program.graph)
    assert_close(program.module()(*given), fast.OPERATOR.problem.rms(*given))


@pytest.mark.parametrize(
    "body",
    [
        "with torch.enable_grad():\n        x = x.detach().requires_grad_()\n        return grad(x.sin().sum(), x)[0]",
        "return torch.func.grad(lambda x: x.sin().sum())(x)",
    ],
)
def test_a_reference_that_takes_gradients_itself(body):
    problem = f"import torch\nfrom torch.autograd import grad\ndef reference(x):\n    {body}\n"
    fast, x = load(problem + "def generate_input():\n    return torch.randn(8)\n"), torch.randn(8)
    assert_close(torch.compile(fast.reference, backend="aot_eager", fullgraph=True)(x), x.cos())


def test_a_returned_output_argument_stays_the_callers_tensor():
    fast, x, out = load(IN_PLACE, IN_PLACE_KERNEL), torch.randn(8, 4), torch.zeros(8, 4)
    torch.compile(lambda x, out: fast.reference(x, out)[0].add_(1), backend="aot_eager", fullgraph=True)(x, out)
    assert_close(out, x.flip(0) + 1)


def test_a_compiled_transform_gets_the_reference(lenient):
    fast, x, w = load(RMS, RMS_KERNEL), torch.randn(9, 8), torch.randn(8)

    def tangent(function):
        return torch.func.jvp(lambda x: function(x, w), (x,), (torch.ones_like(x),))[1]

    with pytest.warns(UserWarning, match="torch.func"):
        assert_close(torch.compile(tangent, backend="aot_eager")(fast.rms), tangent(fast.OPERATOR.problem.rms))
