"""A KernelBench export: `ModelNew` runs the kernel only for the model that was checked."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from sandbox.verdict import CaseResult
from tests.export.helpers import export_of, load, verdict_on
from tests.problems.helpers import FIXTURES, PATHS

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width, heads=8):
        super(Model, self).__init__()
        self.linear, self.heads, self.drop = nn.Linear(width, width), heads, nn.Dropout(0.0)
        self.gain = torch.randn(width)

    def forward(self, x):
        return self.drop(self.linear(x).unflatten(1, (self.heads, -1)).softmax(2).flatten(1)) * self.gain

batch, width = 6, 24
get_inputs = lambda: [torch.rand(batch, width)]
get_init_inputs = lambda: [width]
"""
KERNEL = """
def custom_kernel(data):
    x, w = data
    y = x.detach() @ w["linear.weight"].detach().t() + w["linear.bias"].detach()
    return y.view(len(x), 8, 3).softmax(2).flatten(1) * w["gain"]
"""
X = torch.linspace(-1, 1, 144).view(6, 24)


@pytest.fixture(scope="module")
def fast():
    return load(PROBLEM, KERNEL)


def pair(fast, *arguments, **named):
    models = []
    for kind in (fast.ModelNew, fast.OPERATOR.problem.Model):
        torch.manual_seed(1)
        models.append(kind(*arguments, **named))
    return models


@pytest.mark.parametrize("compiles", [False, True])
def test_it_has_the_originals_weights_result_and_gradients(fast, compiles):
    ours, theirs = pair(fast, heads=8, width=24)
    assert_close(ours.state_dict(), theirs.state_dict())
    results = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours)(X), theirs(X)
    assert_close(*results)
    sum(result.square().sum() for result in results).backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (ours, theirs)))


def test_copies_keywords_and_a_mode_that_changes_nothing(fast):
    ours, theirs = pair(fast, 24)
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(ours))).eval()(x=X), theirs(X))


def test_twelve_heads_are_not_eight(lenient):
    ours, theirs = pair(load(PROBLEM, KERNEL), 24, 12)
    with pytest.warns(UserWarning, match="built with heads=12, but was checked with 8"):
        assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(X), theirs(X))
    assert_close(ours(X), theirs(X))


def test_a_replaced_layer_is_noticed(fast):
    model = fast.ModelNew(24)
    model.drop = torch.nn.ReLU()
    with pytest.raises(RuntimeError, match="drop has been replaced"):
        model(X)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: setattr(model, "heads", 12), "heads has been changed"),
        (lambda model: setattr(model.drop, "p", 1.0), "drop.p has been changed"),
        (lambda model: setattr(model.drop, "forward", torch.neg), "drop has been replaced"),
        (lambda model: model.drop.register_full_backward_hook(lambda *_: None), "drop has a hook"),
    ],
)
def test_a_change_after_the_constructor_is_noticed(lenient, change, cause):
    ours, theirs = pair(load(PROBLEM, KERNEL), 24)
    change(ours), change(theirs)
    with pytest.warns(UserWarning, match=cause):
        assert_close(ours(X), theirs(X))


def test_a_batch_norm_runs_its_kernel_only_in_training_mode_at_the_checked_size():
    verdict = verdict_on("small", cases=[CaseResult(name="small", params={"batch": 16}, time_ms=1)])
    ours, theirs = pair(load(FIXTURES / PATHS["kernelbench"], None, verdict), 256, 64)
    x = torch.rand(16, 256)
    with torch.no_grad():
        assert_close((ours(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
        with pytest.raises(RuntimeError, match=r"x is float32\[8, 256\]"):
            ours(x[:8])
        with pytest.raises(RuntimeError, match="checked in training mode"):
            ours.eval()(x)


def test_the_rules_of_kernelbenchs_static_check_are_named():
    [plain] = export_of(PROBLEM, KERNEL).warnings
    [cuda] = export_of(PROBLEM, "from warplog_cuda import build\nbuild('__global__ void k() {}')\n").warnings
    assert "code_bypass" in plain and "cuda_impl" not in plain and "cuda_impl" in cuda


def test_an_overridden_method_is_used(lenient):
    problem = PROBLEM.replace("* self.gain", "* self.scale()\n\n    def scale(self):\n        return self.gain")
    fast = load(problem, KERNEL)

    class Louder(fast.ModelNew):
        def scale(self):
            return self.gain * 3

    model = Louder(24)
    with pytest.warns(UserWarning, match="the method scale"):
        assert_close(model(X), fast.OPERATOR.problem.Model.forward(model, X))


@pytest.mark.parametrize(
    ("own", "other"),
    [("scale = 1.0", 3.0), ("scale = property(lambda self: 1.0)", property(lambda self: 3.0))],
    ids=["constant", "property"],
)
def test_an_overridden_class_attribute_is_used(lenient, own, other):
    fast = load(PROBLEM.replace("* self.gain", f"* self.gain * self.scale\n\n    {own}"), KERNEL)
    model = type("Louder", (fast.ModelNew,), {"scale": other})(24)
    with pytest.warns(UserWarning, match="scale has been"):
        assert_close(model(X), fast.OPERATOR.problem.Model.forward(model, X))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_traces_the_original(lenient):
    ours, theirs = pair(load(PROBLEM, KERNEL), 24)
    with pytest.warns(UserWarning, match="torch.jit"):
        assert_close(torch.jit.trace(ours, X)(X * 2), theirs(X * 2))
