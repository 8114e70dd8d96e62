"""`prepare` runs once for each set of constants, and again when they change."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from tests.export.helpers import RAW, RMS, load

PROBLEM = RMS + 'CONSTANTS = ["w"]\n'
KERNEL = f"""{RAW}
import weakref

def prepare(constants):
    packed = raw(constants["w"]) * 2
    CALLS.append(weakref.ref(packed))
    return packed, constants["w"][:]

def custom_kernel(data, prepared):
    x = raw(data[0])
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * (prepared[0] - prepared[1])
"""
X = torch.arange(72.0).view(9, 8)


@pytest.fixture
def fast():
    return load(PROBLEM, KERNEL)


def agree(fast, *weights, function=None):
    for weight in weights:
        assert_close((function or fast.rms)(X, weight), fast.OPERATOR.problem.rms(X, weight))
    return len(fast.CALLS)


def test_many_layers_share_an_export(fast):
    layers = [torch.nn.Parameter(torch.randn(8)), torch.randn(8), *torch.randn(8, 2).t()]
    assert agree(fast, *layers, *layers, layers[1].detach()) == 4
    layers[1].mul_(3)
    assert agree(fast, *layers) == 5
    layers[0].data = torch.randn(8)
    assert agree(fast, *layers) == 6
    layers[0].data.mul_(2)
    fast.OPERATOR.forget_constants()
    assert agree(fast, layers[0]) == 7


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizers_step_is_a_change(fast, options):
    weight = torch.nn.Parameter(torch.randn(8))
    optimizer = torch.optim.AdamW([weight], lr=0.1, **options)
    for step in (1, 2):
        fast.rms(X, weight).sum().backward()
        assert agree(fast, weight) == step
        optimizer.step()


def test_nothing_outlives_the_weights(fast):
    weight = torch.randn(8)
    agree(fast, *[weight] * 6)
    memory = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert memory() is None and fast.CALLS[0]() is None


def test_a_change_in_inference_mode_is_seen(fast):
    with torch.inference_mode():
        weight = torch.randn(8)
        agree(fast, weight)
        agree(fast, weight.mul_(2))


def test_compiled_code_prepares_once_too(fast):
    compiled = torch.compile(fast.rms, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for count, weight in ((1, torch.nn.Parameter(torch.randn(8))), (3, torch.randn(8))):
            assert agree(fast, weight, weight, function=compiled) == count
            assert agree(fast, weight.mul_(2), function=compiled) == count + 1


def test_a_helper_named_prepare_is_left_alone():
    kernel = "prepare = lambda x: x + 1\ncustom_kernel = lambda data: prepare(data[0])"
    assert_close(load(PROBLEM, kernel).rms(X, X[0]), X + 1)


@pytest.mark.parametrize("change", ["write", "fused step", "load_state_dict", "to", "assign", "forget"])
def test_a_repeated_call_sees_each_change(fast, change):
    layer = torch.nn.RMSNorm(8)
    with torch.no_grad():
        assert agree(fast, *[layer.weight] * 6) == 1
        changed(layer, change, fast)
        assert agree(fast, *[layer.weight] * 2) == 2


def changed(layer, change, fast):
    if change == "write":
        torch._foreach_mul_([layer.weight], 1.5)
    elif change == "fused step":
        layer.weight.grad = torch.ones(8)
        torch.optim.SGD(layer.parameters(), 0.1, fused=True).step()
    elif change == "to":
        layer.to(torch.float64).to(torch.float32)
    elif change == "forget":
        layer.weight.data.mul_(2)
        fast.OPERATOR.forget_constants()
    else:
        layer.load_state_dict({"weight": torch.randn(8)}, assign=change == "assign")


def test_compiled_code_is_dropped_when_constants_that_a_graph_took_change(fast, monkeypatch):
    """The backend stands in for CUDA graphs: it warms up, records for each set of addresses, and repeats the result."""
    layer, graphs = torch.nn.RMSNorm(8), []
    get = fast.OPERATOR._guarded.prepared.get
    is_captured = get.__closure__[get.__code__.co_freevars.index("is_captured")]

    def backend(graph, _):
        (operator,) = [node.target for node in graph.graph.nodes if "warplog" in str(node.target)]
        graphs.append(may_capture := torch.Tag.cudagraph_unsafe not in operator.tags)
        recorded = {}

        def run(*given):
            if not (may_capture and recorded):
                recorded["warm"] = True
                return graph(*given)
            if (addresses := tuple(each.data_ptr() for each in given)) not in recorded:
                with monkeypatch.context() as patch:
                    patch.setattr(is_captured, "cell_contents", lambda _: True)
                    recorded[addresses] = graph(*given)
            return recorded[addresses]

        return run

    compiled = torch.compile(fast.rms, backend=backend, fullgraph=True)
    with torch.no_grad():
        for change in ("write", "fused step", "to", "forget", "assign", "load_state_dict"):
            agree(fast, *[layer.weight] * 3, function=compiled)
            changed(layer, change, fast)
    assert graphs == [True, True, True, False]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_rehearsal_shares_context_variables_such_as_tritons_allocator(monkeypatch, is_loaded):
    sets = "import contextvars\nALLOCATOR = contextvars.ContextVar('allocator')\nALLOCATOR.set(1)\n"
    fast = load(PROBLEM, sets + KERNEL.replace("    x = raw(data[0])", "    x = raw(data[0]) * ALLOCATOR.get()"))
    monkeypatch.setenv("WARPLOG_STRICT", "1")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    operators, weight = fast.OPERATOR._operators, torch.randn(8)
    if is_loaded:
        operators.guarded.kernel(X.device)
    operators._rehearse(*operators.select((X, weight, 1e-6))[1])
    assert len(fast.CALLS) == agree(fast, weight) == 1


def test_a_compiled_step_that_uses_a_constant_and_then_updates_it(fast):
    weight = torch.nn.Parameter(torch.randn(8), requires_grad=False)
    step = torch.compile(lambda: (fast.rms(X, weight), weight.add_(1))[0], backend="aot_eager", fullgraph=True)
    for function in (fast.rms, torch.compile(fast.rms, backend="aot_eager", fullgraph=True)):
        for _ in range(2):
            assert_close(fast.OPERATOR.problem.rms(X, weight), step())
            assert agree(fast, weight, function=function) == agree(fast, weight, weight, function=function)
