"""An export gives the reference's result and gradients on any call, and runs its kernel only on checked ones."""

import subprocess
import sys
import types
import warnings

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from sandbox.verdict import CaseResult, Environment, Neighbour, Ratio
from tests.export.helpers import RAW, RMS, RMS_KERNEL, export_of, imported, load, verdict_on

LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "misaligned": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
}
IN_PLACE = """
import torch
OUTPUTS = ["out"]
def reference(x, out):
    out.add_(x.flip(0))
    return out, x.sum()
def generate_input(n=8):
    return torch.randn(n, 4), torch.randn(n, 4)
"""
IN_PLACE_KERNEL = f"""{RAW}
def custom_kernel(data):
    x, out = data
    for row in range(len(x)):
        raw(out.data)[row] += raw(x)[-1 - row]
    return out, raw(x).sum()
"""


@pytest.fixture(scope="module")
def fast():
    return load(RMS, RMS_KERNEL)


def refusal(function, *arguments):
    with pytest.raises(RuntimeError, match="cannot use its kernel") as caught:
        function(*arguments)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore:rms runs the reference")
@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    outer=st.sampled_from([(), (), (), (), (3,), None]),
    rows=st.integers(0, 70),
    width=st.sampled_from([8, 16, 24, 40, 48, 56, 12, 1]),
    dtype=st.sampled_from([torch.float32] * 6 + [torch.float16, torch.bfloat16, torch.float64]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    needs=st.tuples(st.booleans(), st.booleans()),
    eps=st.sampled_from([1e-6] * 5 + [0.5]),
)
@example((), 5, 16, torch.float32, ("transposed", "misaligned"), (True, True), 1e-6)
def test_any_call_equals_the_reference(fast, lenient, outer, rows, width, dtype, layouts, needs, eps):
    shapes = ((width,) if outer is None else (*outer, rows, width), (width,))
    inputs = [LAYOUTS[layout](torch.randn(shape, dtype=dtype)) for shape, layout in zip(shapes, layouts, strict=True)]
    inputs = [tensor.requires_grad_(need) for tensor, need in zip(inputs, needs, strict=True)]
    fast.CALLS.clear()
    ours, theirs = fast.rms(*inputs, eps), fast.OPERATOR.problem.rms(*inputs, eps)
    assert_close(ours, theirs)
    assert ours.requires_grad == theirs.requires_grad
    if wanted := [tensor for tensor in inputs if tensor.requires_grad]:
        upstream = torch.randn_like(theirs)
        assert_close(torch.autograd.grad(ours, wanted, upstream), torch.autograd.grad(theirs, wanted, upstream))
    is_checked = outer == () and 2 <= rows <= 64 and width in range(8, 49, 8) and (dtype, eps) == (torch.float32, 1e-6)
    assert len(fast.CALLS) == is_checked


def test_a_fallback_warns_once_and_names_its_cause(lenient):
    fast = load(RMS, RMS_KERNEL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast.rms(torch.ones(9, 8).half(), torch.ones(8).half())
        fast.rms(torch.ones(9, 7), torch.ones(7))
    assert len(caught) == 1 and "x is float16[9, 8], but was checked as float32[64, 48]" in str(caught[0].message)


def shaped(sizes, listed):
    problem = f"""
import torch
def reference(*, a, b, count):
    return a.sum() + b.sum()
def generate_input(n, m):
    return dict(zip(("a", "b", "count"), (*map(torch.ones, ({sizes})[:2]), ({sizes})[2])))
SHAPES = [dict(n=n, m=m) for n, m in {listed}]
"""
    function = load(problem).reference
    return lambda a, b, count: function(a=torch.ones(a), b=torch.ones(b), count=count)


@pytest.mark.parametrize(
    ("sizes", "listed", "allowed", "refused"),
    [
        ("n, m, 0", [(12, 5), (60, 5)], [(36, 5, 0)], [(30, 5, 0), (72, 5, 0), (0, 5, 0), (36, 6, 0), (36, 5, 1)]),
        ("n, n, n", [(3, 1), (10, 1)], [(7, 7, 7)], [(7, 1, 7), (7, 8, 7), (7, 7, 6)]),
        ("n, 3 * n, 0", [(3, 1), (10, 1)], [(4, 12, 0)], [(4, 24, 0)]),
        ("n, n + 1, 0", [(3, 1), (10, 1)], [(5, 6, 0)], [(5, 7, 0)]),
        ("(n, m), n * m, 0", [(2, 3), (9, 2), (4, 7)], [((4, 5), 20, 0)], [((4, 5), 22, 0)]),
        ("n, -(-n // 16), 0", [(20, 1), (75, 1), (99, 1)], [(75, 5, 0)], [(75, 3, 0)]),
        ("n, m, 0", [(16, 3), (256, 3)], [(64, 3, 0)], [(48, 3, 0)]),
        ("n, m, 0", [(3, 2), (11, 2)], [(5, 2, 0)], [(6, 2, 0)]),
        ("n, m, 0", [(3, 4), (10, 17)], [(5, 9, 0)], [(9, 5, 0)]),
        ("n, 2, m", [(3, 0), (10, 0), (5, 2)], [(7, 2, 0), (5, 2, 2)], [(7, 2, 1), (7, 2, 2)]),
    ],
)
def test_sizes_keep_all_that_the_checked_ones_share(sizes, listed, allowed, refused):
    function = shaped(sizes, listed)
    assert all(function(*call) > 0 for call in allowed)
    assert all(refusal(function, *call) for call in refused)


def test_the_small_size_vouches_for_its_own_shapes_only():
    fast = load(RMS, RMS_KERNEL, verdict_on("small"))
    assert fast.rms(torch.ones(2, 24), torch.ones(24)).shape == (2, 24)
    assert refusal(fast.rms, torch.ones(64, 48), torch.ones(48)) and refusal(
        fast.rms, torch.ones(5, 16), torch.ones(16)
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"status": "wrong"}, "passed no check"),
        ({"check": "published"}, "was checked as float32[64, 48]"),
        ({"unchecked": ["rows=9, width=8"]}, "was checked as float32[64, 48] or float32[2, 24]"),
        ({"execution": "interpreted"}, "TRITON_INTERPRET"),
        ({"device": "H100", "environment": Environment(device="H100", arch="sm_90")}, "checked on sm_90"),
    ],
)
def test_what_the_verdict_did_not_reach_is_refused(fields, cause, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert cause in refusal(load(RMS, RMS_KERNEL, verdict_on(**fields)).rms, torch.ones(9, 8), torch.ones(8))


def test_a_shape_where_the_kernel_was_slower_runs_the_reference():
    case = CaseResult(name="", params={"rows": 64, "width": 48}, time_ms=1, speedup=Ratio(value=0.5, low=0.4, high=0.6))
    neighbours = [Neighbour(params={"rows": n, "width": 16}, time_ms=1, speedup=n / 25) for n in (20, 30)]
    verdict = verdict_on(cases=[case], neighbours=neighbours)
    assert load(RMS, RMS_KERNEL, verdict).rms(torch.ones(64, 48), torch.ones(48)).any()  # a CPU's times say nothing
    verdict.device, verdict.environment = "a GPU", Environment(device="a GPU", arch="cpu")
    fast = load(RMS, RMS_KERNEL, verdict)
    assert "slower" in refusal(fast.rms, torch.ones(64, 48), torch.ones(48))
    assert "slower" in refusal(fast.rms, torch.ones(20, 16), torch.ones(16))
    assert fast.rms(torch.ones(30, 16), torch.ones(16)).any()


def test_an_int64_page_table_is_not_read_as_int32(lenient):
    problem = """
import torch
def reference(pages, table):
    return pages[table]
def generate_input():
    return torch.randn(6, 4), torch.randperm(6).int()
"""
    kernel = "import torch\ncustom_kernel = lambda data: data[0][data[1].view(torch.int32)[:6]]"
    pages, table = torch.randn(6, 4), torch.randperm(6)
    with pytest.warns(UserWarning, match=r"table is int64\[6\]"):
        assert_close(load(problem, kernel).reference(pages, table), pages[table])


def test_a_kernel_gets_the_layout_that_it_was_checked_with():
    problem = RMS.replace("torch.randn(rows, width)", "torch.randn(width, rows).t()")
    fast = load(problem, "custom_kernel = lambda data: data[0].as_strided(data[0].shape, (1, len(data[0]))) * 1")
    x = torch.randn(5, 16)
    assert_close(fast.rms(x, torch.ones(16)), x)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced", "misaligned"])
def test_an_output_argument_is_written_in_place(layout):
    x, out = torch.randn(8, 4), LAYOUTS[layout](torch.randn(8, 4))
    expected, version = out + x.flip(0), out._version
    assert load(IN_PLACE, IN_PLACE_KERNEL).reference(x, out)[0] is out and out._version > version
    assert_close(out, expected)


def test_writes_that_overlap_or_need_gradients_go_to_the_reference(lenient):
    fast, x = load(IN_PLACE, IN_PLACE_KERNEL), torch.randn(8, 4)
    expected = x + x.flip(0)
    with pytest.warns(UserWarning, match="shares its memory"):
        assert_close(fast.reference(x, x)[0], expected)
    fast.reference(x.requires_grad_(), torch.zeros(8, 4))[0].sum().backward()
    assert_close(x.grad, torch.ones(8, 4))


def test_a_buffer_that_the_kernel_keeps_is_not_handed_out():
    kernel = "import torch\nKEPT = torch.empty(64 * 48)\n"
    kernel += "custom_kernel = lambda data: KEPT[: data[0].numel()].view_as(data[0]).copy_(data[0])"
    fast = load(RMS, kernel)
    results = [fast.rms(torch.full((9, 8), float(n)), torch.ones(8)) for n in range(6)]
    assert [result.mean() for result in results] == list(range(6))


def test_a_new_output_is_not_copied():
    fast = load(
        RMS, "AT = []\ndef custom_kernel(data):\n    y = data[0] * 2\n    AT.append(y.data_ptr())\n    return y[:]"
    )
    assert fast.rms(torch.ones(9, 8), torch.ones(8)).data_ptr() == fast.AT[0]


def test_autocast_gives_the_references_dtype(fast, lenient):
    product = load(RMS.replace("* w\n", "@ w.diag()\n"), RMS_KERNEL)
    x, w = torch.randn(9, 8), torch.randn(8)
    fast.CALLS.clear()
    with torch.autocast("cpu"):
        assert fast.rms(x, w).dtype == torch.float32 and fast.CALLS
        with pytest.warns(UserWarning, match="autocast"):
            assert product.rms(x, w).dtype == torch.bfloat16
    assert product.rms(x, w).dtype == torch.float32 and product.CALLS


def test_second_derivatives_and_torch_func(fast, lenient):
    x, w, found = torch.randn(9, 8, requires_grad=True), torch.randn(8), []
    for rms in (fast.rms, fast.OPERATOR.problem.rms):
        [first] = torch.autograd.grad(rms(x, w).square().sum(), x, create_graph=True)
        with warnings.catch_warnings(action="ignore"):
            found.append((torch.autograd.grad(first.sum(), x), torch.vmap(rms, (None, 0))(x, w.expand(2, 8))))
    assert_close(*found)


def test_exports_of_one_problem_stay_apart():
    texts = [export_of(RMS, f"GAIN = {n}\ncustom_kernel = lambda data: data[0] * GAIN").text for n in (2, 3, 3)]
    assert [module.rms(torch.ones(9, 8), torch.ones(8)).mean() for module in list(map(imported, texts))] == [2, 3, 3]


@pytest.mark.parametrize("kernel", ["import a_missing_library", "custom_kernel = lambda data: 1 / 0", "def broken("])
def test_a_kernel_that_cannot_run_here_falls_back(kernel, lenient):
    fast, x = load(RMS, kernel), torch.randn(9, 8)
    with pytest.warns(UserWarning, match="Error"):
        assert_close(fast.rms(x, x[0]), fast.OPERATOR.problem.rms(x, x[0]))


def test_the_file_needs_no_warplog_triton_or_nvcc(tmp_path, lenient):
    kernel = "import triton\nfrom warplog_cuda import build\nlibrary = build('')\n"
    (tmp_path / "fast.py").write_text(export_of(RMS, kernel).text)
    script = "import sys; sys.modules.update(dict.fromkeys(['triton', 'agent', 'sandbox', 'problems', 'warplog']))\n"
    script += "import torch, fast; print(fast.rms(torch.ones(9, 8), torch.ones(8)).shape)"
    done = subprocess.run([sys.executable, "-E", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "[9, 8]" in done.stdout and "cannot be loaded here" in done.stderr


def test_tensors_inside_an_object_are_neither_recorded_nor_trusted():
    problem = """
import torch, types
def reference(x, cache):
    return x + cache.keys
def generate_input():
    return torch.randn(4), types.SimpleNamespace(keys=torch.ones(4))
"""
    fast = load(problem)
    assert fast.OPERATOR.record["calls"][0]["arguments"] == ["float32[4]", "an object"]
    assert "cannot look into" in refusal(fast.reference, torch.ones(4), types.SimpleNamespace(keys=torch.ones(4)))


def test_a_repeated_call_keeps_every_guard(lenient):
    fast = load(RMS, RMS_KERNEL.replace("CALLS.append", "assert not data[0].is_neg()\n    CALLS.append"))
    x, w, reference = torch.randn(9, 8), torch.randn(8), fast.OPERATOR.problem.rms
    tracked = x.clone().requires_grad_()
    for _ in range(5):
        fast.rms(x, w)
        with torch.no_grad():
            fast.rms(tracked, w)
    others = [
        (torch.randn(73)[1:].view(9, 8), w), (torch.randn(8, 9).t(), w), (x, w[:1].expand(8)), (x, w[:1]), (x, 2.0),
        (x.double(), w), (x, w, 0.5), (x, w, torch.tensor(0.5)), (torch._neg_view(x), w), (x[:0], w), (tracked, w),
    ]  # fmt: skip
    with pytest.warns(UserWarning, match="runs the reference"):
        for other in others:
            assert_close(fast.rms(*other), reference(*other))
    assert_close(*(torch.autograd.grad(rms(tracked, w).sum(), tracked) for rms in (fast.rms, reference)))


def test_a_repeated_write_is_counted_and_may_not_overlap(lenient):
    fast, x, out = load(IN_PLACE, IN_PLACE_KERNEL), torch.randn(8, 4), torch.zeros(8, 4)
    for _ in range(6):
        before = out._version
        fast.reference(x, out)
        assert out._version > before
    both = torch.randn(12, 4)
    for first, second in ((slice(8), slice(4, 12)), (slice(4, 12), slice(8))):
        expected = both[second] + both[first].flip(0)
        with warnings.catch_warnings(action="ignore"):
            fast.reference(both[first], both[second])
        assert_close(both[second], expected)


@pytest.mark.parametrize("second", ["x.clone()", "x"])
def test_an_input_is_returned_only_where_the_reference_returns_it(second):
    problem = RMS.replace("+ eps) * w", f"+ eps) * w, {second}")
    fast, x = load(problem, "def custom_kernel(data):\n    return data[0] * 2, data[0]\n"), torch.randn(9, 8)
    for _ in range(6):  # beyond the first calls, which are watched
        assert (fast.rms(x, torch.ones(8))[1].data_ptr() == x.data_ptr()) == (second == "x")
