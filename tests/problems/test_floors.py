"""The estimated cost of an imported problem counts the cheapest arithmetic, and only the bytes that are touched."""

import pytest

from tests.problems.helpers import loaded

PRODUCT, ATTEND = 2 * 256**3, "torch.nn.functional.scaled_dot_product_attention"
CAUSAL = "torch.ones(256, 256).tril().bool()"


@pytest.fixture
def cost(write):
    def of(body, inputs, parameters="x, y", more=""):
        problem, suite = loaded(write(body, inputs, f"SHAPES = TEST_SHAPES = [{{'n': 256}}]\n{more}", parameters))
        return problem.cost(suite.timed[0])

    return of


@pytest.mark.parametrize(
    ("body", "dtype", "strict", "published"),
    [("x @ y", "float", 3, 1), ("x @ y", "half", 1, 1), ("x.float() @ y.float()", "bfloat16", 1, 1)],
)
def test_products_are_counted_on_the_tensor_cores(cost, body, dtype, strict, published):
    found = cost(f"return {body}", f"torch.randn(2, n, n).{dtype}().unbind()")
    assert (found.flops, found.unit) == (PRODUCT, "fp16")
    assert [found.under(check).floor_flops / PRODUCT for check in ("equal-work", "published")] == [strict, published]


def test_a_declared_count_of_flops_runs_on_the_same_units(cost):
    found = cost("return x @ y", "torch.randn(2, n, n).unbind()", more="def cost(n): return {'flops': 1000}")
    assert (found.unit, found.floor_flops, found.under("published").floor_flops) == ("fp16", 3000, 1000)


@pytest.mark.parametrize(
    ("body", "share"),
    [
        (f"{ATTEND}(x, y, y)", 1),
        (f"{ATTEND}(x, y, y, is_causal=True)", 0.5),
        (f"{ATTEND}(x, y, y, {CAUSAL})", 0.5),
        (f"(x @ y.mT).masked_fill(~{CAUSAL}, -1e9).softmax(-1) @ y", 0.5),
        ("(x @ y.mT).tril() @ y", 0.5),
        ("(x @ y.mT).relu() @ y", 1),
    ],
)
def test_masked_scores_are_not_counted(cost, body, share):
    found = cost(f"return {body}", "torch.randn(2, 1, 1, n, n).unbind()")
    assert found.floor_flops == pytest.approx(3 * 2 * PRODUCT * share, rel=0.01)


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("x + 1", 256),
        ("x[:16] + x[:16].exp()", 16),
        ("x[y]", 8),
        ("torch.nn.functional.embedding(y.repeat(3), x)", 8),
        ("x.double().index_select(0, y).sum(0).float()", 8),
        ("x.view(64, 4, 64)[y].reshape(-1, 64)[:21].sum(0)", 21),
        (f"{ATTEND}(torch.ones(1, 1, 1, 64), x[None, None], x[None, None], torch.arange(256)[None] < 32)", 32),
        ("(torch.ones(1, 64) @ x.T).masked_fill(torch.arange(256) >= 32, -torch.inf).softmax(1) @ x", 32),
    ],
)
def test_only_the_rows_that_are_read_count(cost, body, rows):
    found = cost(f"return {body}", "torch.randn(n, 64), torch.randperm(64)[:8]")
    assert found.bytes_read == rows * 256 + 64 * ("y" in body)
    assert found.footprint > 256 * 256


def test_a_cache_is_written_only_where_it_changes(cost):
    inputs = "torch.randn(n, 64), torch.randperm(n)[:8], torch.randn(8, 64)"
    found = cost("x[y] = z", inputs, "x, y, z", "OUTPUTS = ['x']")
    assert (found.bytes_read, found.bytes_written) == (8 * 256 + 64, 8 * 256)


@pytest.mark.parametrize(
    ("body", "per_point"),
    [("torch.fft.irfft(torch.fft.rfft(x))", 2 * 2.5 * 8), ("torch.view_as_real(torch.fft.fft2(y.cfloat()))", 5 * 16)],
)
def test_an_fft_is_counted_by_the_usual_formula(cost, body, per_point):
    assert cost(f"return {body}", "torch.randn(2, n, n).unbind()").flops == pytest.approx(per_point * 256**2, rel=0.05)
