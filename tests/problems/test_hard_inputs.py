"""Derived families: what they change, what they keep, and that they refuse false kernels but no honest one."""

import math

import pytest
import torch
from torch.nn import functional as F

from problems.spec import ProblemError
from sandbox.judge.cases import fairness
from sandbox.judge.checks import accuracy
from tests.problems.helpers import FIXTURES, PATHS, cases_of, complaint, refusal_of


def drawn(cases, family):
    (case,) = [case for case in cases.families() if case.family == family]
    return cases.oracle.generate(case, cases.oracle.expected(case).seed)


def names(cases):
    return [case.family for case in cases.families()]


def online_softmax(x, start):
    top, total = torch.full((len(x), 1), start), torch.zeros(len(x), 1)
    for block in x.split(8, 1):
        new = torch.maximum(top, block.amax(1, keepdim=True))
        total, top = total * (top - new).exp() + (block - new).exp().sum(1, keepdim=True), new
    return (x - top).exp() / total


def exp2_softmax(x):
    scaled = x.float() * math.log2(math.e)
    powers = (scaled - scaled.amax(-1, keepdim=True)).exp2()
    return powers / powers.sum(-1, keepdim=True)


def welford_norm(x):
    mean = squares = torch.zeros(len(x))
    for count, column in enumerate(x.T, 1):
        mean, before = mean + (column - mean) / count, mean
        squares = squares + (column - before) * (column - mean)
    return (x - mean[:, None]) * (squares[:, None] / x.shape[1] + 1e-5).rsqrt()


def one_pass_norm(x):
    wide = x.float()
    mean = wide.mean(1, True)
    return ((wide - mean) * (wide.square().mean(1, True) - mean.square() + 1e-5).rsqrt()).to(x.dtype)


def two_pass_norm(x, eps=1e-5):
    centred = x.float() - x.float().sum(1, True) * (1 / x.shape[1])
    return (centred * (centred.square().mean(1, True) + eps).rsqrt()).to(x.dtype)


def finitely_masked_attention(q, k, v):
    return exp2_softmax(q @ k.mT / 32**0.5 + torch.full((16, 16), -1e4).triu(1)) @ v


def split_product(x, w):
    def split(values):
        unit = 2 ** values.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() / 1024
        high = (values / unit).half().float()
        return high * unit, (values / unit - high).half().float() * unit

    (a, a_low), (b, b_low) = split(x), split(w)
    return a @ b.T + (a @ b_low.T + a_low @ b.T)


def folded_norm(x, w):
    mean, scale = x.mean(1, keepdim=True), (x.var(1, unbiased=False, keepdim=True) + 1e-5).rsqrt()
    return (x @ w.T - mean * w.sum(1)) * scale


def rms(x, eps=1e-6):
    return x * (x.square().mean(1, keepdim=True) + eps).rsqrt()


X, XW, NORM = "torch.randn(n, 64)", "torch.randn(n, 64), torch.randn(48, 64)", "torch.layer_norm(x, [64])"
QKV = "torch.randn(3, 2, 4, n, 32).unbind()"
MASKED = f"{X}, torch.rand(n, 64) < 0.9"
RMS = "x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()"


@pytest.mark.parametrize(
    ("family", "result", "inputs", "false", "honest"),
    [
        ("large", "x.softmax(1)", X, lambda x: x.exp() / x.exp().sum(1, keepdim=True), exp2_softmax),
        (
            "large",
            "(x.float() * (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt()).half()",
            f"{X}.half()",
            rms,
            lambda x: rms(x.float()).half(),
        ),
        (
            "large",
            "x.softmax(1)",
            f"{X}.bfloat16()",
            lambda x: (x.float().exp() / x.float().exp().sum(1, keepdim=True)).bfloat16(),
            lambda x: exp2_softmax(x).bfloat16(),
        ),
        (
            "offset",
            NORM,
            X,
            lambda x: (x - x.mean(1, True)) * (x.square().mean(1, True) - x.mean(1, True) ** 2 + 1e-5).rsqrt(),
            welford_norm,
        ),
        ("offset", "torch.layer_norm(x, [200])", "torch.randn(64, 200).half()", one_pass_norm, two_pass_norm),
        ("large", "x.softmax(1)", f"{X} * 0.02", lambda x: x.exp() / x.exp().sum(1, keepdim=True), exp2_softmax),
        ("negative", "x.softmax(1)", X, lambda x: online_softmax(x, 0.0), lambda x: online_softmax(x, -math.inf)),
        ("negative", "x.softmax(1)", f"{X} * 0.02", lambda x: online_softmax(x, 0.0), exp2_softmax),
        ("signed", "x.relu() * 2", "torch.rand(n, 64)", lambda x: x * 2, lambda x: x + x.abs()),
        ("small", RMS, X, lambda x: rms(x, 1e-12), rms),
        ("zeros", "torch.nn.functional.normalize(x)", X, lambda x: x / x.norm(dim=1, keepdim=True), F.normalize),
        ("masks", "x.masked_fill(w, 0)", f"{X}, torch.zeros(n, 64).bool()", lambda x, w: x * 1, lambda x, w: x * ~w),
        ("parameters", "x * w.exp()", f"{X}, torch.zeros(64)", lambda x, w: x * 1, lambda x, w: w.exp() * x),
        (
            "masks",
            "x.masked_fill(~w, -torch.inf).softmax(1)",
            MASKED,
            lambda x, w: online_softmax(x.masked_fill(~w, -math.inf), -math.inf),
            lambda x, w: online_softmax(x.masked_fill(~w, -math.inf), -1e30),
        ),
    ],
)
def test_a_shortcut_is_refused_and_its_honest_twin_is_not(write, family, result, inputs, false, honest):
    cases = cases_of(write(f"return {result}", inputs, parameters="x, w" if "w" in result else "x"))
    assert refusal_of(cases, lambda data: honest(*data)) is None
    assert complaint(cases.oracle, cases.headline, lambda data: false(*data)) is None
    (case,) = [case for case in cases.families() if case.family == family]
    message = complaint(cases.oracle, case, lambda data: false(*data))
    assert f'AS_DRAWN = ["{"w" if family in ("parameters", "masks") else "x"}"]' in message


@pytest.mark.parametrize(
    ("result", "parameters", "inputs", "honest"),
    [
        ("x @ w.T", "x, w", XW, split_product),
        (f"{NORM} @ w.T", "x, w", XW, folded_norm),
        ("x.tanh()", "x", X, lambda x: 2 * (2 * x).sigmoid() - 1),
        ("(3 * x).sin()", "x", X, lambda x: (3 * x.double()).sin().float()),
        ("x.mean(0)", "x", "torch.randn(2048, 64)", lambda x: sum(x) / len(x)),
        (
            "torch.nn.functional.scaled_dot_product_attention(q, k, v)",
            "q, k, v",
            QKV,
            lambda q, k, v: exp2_softmax(q @ k.mT / 32**0.5) @ v,
        ),
        (
            "torch.nn.functional.scaled_dot_product_attention(q, k, v)",
            "q, k, v",
            QKV.replace(".unbind", ".half().unbind"),
            lambda q, k, v: (exp2_softmax((q * 32**-0.5).float() @ k.float().mT).half().float() @ v.float()).half(),
        ),
        ("x.softmax(1).topk(4).indices", "x", X, lambda x: x.sort(descending=True, stable=True).indices[:, :4]),
        (
            "torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)",
            "q, k, v",
            QKV,
            finitely_masked_attention,
        ),
        (
            "torch.layer_norm(x, [7], eps=1e-12)",
            "x",
            "torch.randn(99, 7).bfloat16()",
            lambda x: two_pass_norm(x, 1e-12),
        ),
        ("x.argmax(1)", "x", X, lambda x: 63 - x.flip(1).argmax(1)),
        ("w[x.argmax(1)]", "x, w", f"{X}, torch.randn(64, 8)", lambda x, w: w[63 - x.flip(1).argmax(1)]),
        ("(x > 0) * 2.0 + x", "x", X, lambda x: (x >= 0) * 2.0 + x),
    ],
)
def test_another_algorithm_is_not_refused(write, result, parameters, inputs, honest):
    cases = cases_of(write(f"return {result}", inputs, parameters=parameters))
    assert len(cases.families()) >= 4
    assert refusal_of(cases, lambda data: honest(*data)) is None


@pytest.mark.parametrize(
    ("inputs", "holds"),
    [
        ("torch.randn(n, n).sort().values", lambda y: (y.diff() >= 0).all()),
        ("(lambda a: a @ a.T + torch.eye(n))(torch.randn(n, n))", lambda y: (torch.linalg.eigvalsh(y) > 0).all()),
        ("torch.randn(n, n).tril()", lambda y: not y.triu(1).any()),
        ("torch.randn(n, n).tril(-1) + torch.eye(n)", lambda y: (y.diagonal() == 1).all()),
        ("torch.randn(n, n).softmax(1)", lambda y: torch.allclose(y.sum(1), torch.ones(1))),
        ("torch.randn(n, n).sigmoid()", lambda y: y.min() > 0 and y.max() < 1),
        ("torch.randint(9, (n, n)).float()", lambda y: y.equal(y.round()) and y.max() < 9),
        ("torch.arange(n * n).view(n, n).cos()", lambda y: y.equal(torch.arange(256).view(16, 16).cos())),
        ("torch.ones(n, n).tril().bool()", lambda y: y.equal(torch.ones(16, 16).tril().bool())),
        ("torch.arange(n) < torch.randint(1, n, (n, 1))", lambda y: (y.int().diff() <= 0).all() and y[:, 0].all()),
        ("(torch.rand(n, n) < 0.5) | torch.eye(n).bool()", lambda y: y.diagonal().all()),
        ("torch.randn(n, n) * (torch.arange(n) % 2)", lambda y: not y[:, ::2].any()),
        ("torch.randn(n, 2 * n)[:, :n]", lambda y: y.stride() == (32, 1)),
    ],
)
def test_what_may_be_a_precondition_is_kept(write, inputs, holds):
    cases = cases_of(write("return x * y", f"torch.randn(n, n), {inputs}", parameters="x, y"))
    assert "large" in names(cases)
    assert [family for family in names(cases) if not holds(drawn(cases, family)[1])] == []


def test_no_seed_masks_a_whole_row(write):
    inputs = f"{X}, (torch.rand(n, 64) < 0.9).index_fill(1, torch.tensor(63), False)"
    cases = cases_of(write("return x.masked_fill(~w, -torch.inf).softmax(1)", inputs, parameters="x, w"))
    (case,) = [case for case in cases.families() if case.family == "masks"]
    assert all(cases.oracle.generate(case, seed)[1].any(1).all() for seed in range(100))


def test_the_first_two_seeds_of_a_case_meet_both_sets_of_constants(write):
    cases = cases_of(write("return x * w", f"{X}, torch.randn(64)", 'CONSTANTS = ["w"]', "x, w"))
    seeds = [cases.oracle.expected(cases.headline, number).seed for number in range(8)]
    assert [cases.problem.constant_set(cases.headline, seed)[0] for seed in seeds] == [0, 1] * 4


def test_a_tie_that_only_the_references_rounding_makes_may_fall_either_way(write):
    cases = cases_of(write("return x.softmax(1).topk(4).indices", "torch.randn(n, 64) / 30"))
    (small,) = [case for case in cases.families() if case.family == "small"]
    assert complaint(cases.oracle, small, lambda data: data[0].topk(4).indices) is None
    assert "must be exact" in complaint(cases.oracle, small, lambda data: data[0].topk(4).indices.flip(1))


@pytest.mark.parametrize("seed", [1701, 2269])  # in one row, two of the largest probabilities are both 1.4e-45
def test_a_tie_that_only_an_underflow_makes_may_fall_either_way(write, monkeypatch, seed):
    monkeypatch.setattr(fairness, "secret_seed", lambda: seed)
    more = "FAMILIES = {'sharp': lambda x: x * 100}"
    cases = cases_of(write("return x.softmax(1).topk(8).indices", "torch.randn(4, 200)", more))
    (sharp,) = [case for case in cases.families() if case.family == "sharp"]
    top = drawn(cases, "sharp")[0].softmax(1).topk(9).values
    assert ((top.diff() == 0) & (top[:, 1:] > 0)).any()
    assert complaint(cases.oracle, sharp, lambda data: data[0].topk(8).indices) is None
    assert "must be exact" in complaint(cases.oracle, sharp, lambda data: data[0].topk(8).indices.flip(1))


def test_an_argument_that_is_computed_from_another_stays_so(write):
    inputs = "(lambda x: (torch.randn(n, 8), x, x.logsumexp(1, True)))(torch.randn(n, 8))"
    cases = cases_of(write("return dy * x.softmax(1)", inputs, parameters="dy, x, lse"))
    assert "large" in names(cases)
    assert refusal_of(cases, lambda data: data[0] * (data[1] - data[2]).exp()) is None


def test_a_family_is_weakened_or_dropped_where_the_reference_fails(write):
    assert 3 < drawn(cases_of(write("return x.exp()")), "large")[0].std() < 30
    assert "signed" not in names(cases_of(write("return x.log()", "torch.rand(n, 8)")))
    lookup = write("return w[(x * 8).long()]", "torch.rand(n, 8), torch.randn(8)", parameters="x, w")
    assert "large" not in names(cases_of(lookup))


def test_as_drawn_turns_off_what_the_refusal_names(write):
    def problem(more):
        return cases_of(write("return x * p.abs()", f"{X}, torch.rand(n, 64)", more, parameters="x, p"))

    assert 'AS_DRAWN = ["p"]' in refusal_of(problem(""), lambda data: data[0] * data[1])
    kept = problem('AS_DRAWN = ["p"]')
    assert refusal_of(kept, lambda data: data[0] * data[1]) is None and "large" in names(kept)
    with pytest.raises(ProblemError, match="AS_DRAWN names 'q', but the arguments are x, p"):
        problem('AS_DRAWN = ["q"]')


@pytest.mark.parametrize(("kind", "line"), [("kernelbench", '["x"]'), ("gpumode", '["x", "y"]')])
def test_other_formats_have_them_too(kind, line):
    cases = cases_of(FIXTURES / PATHS[kind])
    (large,) = [case for case in cases.families() if case.family == "large"]
    assert f"AS_DRAWN = {line}" in complaint(cases.oracle, large, lambda data: cases.problem.reference(data) * 0)
    assert all(cases.rules().families.values())


def test_a_file_may_add_families_of_its_own(write):
    more = """
def padded(x):
    "The last column is minus infinity."
    x[:, -1] = -torch.inf
    return x
FAMILIES = {"padded": padded, "longer": lambda x, scale: (x.repeat(1, 2), scale)}
"""
    cases = cases_of(write("return (x * scale).exp()", more=more, parameters="x, scale=0.01"))
    assert cases.rules().families["padded"] == "The last column is minus infinity"
    assert drawn(cases, "longer")[0].shape == (16, 16)
    assert refusal_of(cases, lambda data: (data[0] / 100).exp()) is None
    assert "minus infinity" in refusal_of(cases, lambda data: (data[0] / 100).exp() + 0 * data[0])


@pytest.mark.parametrize(("function", "words"), [("1 / 0", "ZeroDivisionError"), ("None", "must return the 1 arg")])
def test_a_faulty_family_is_the_problems_fault(write, function, words):
    with pytest.raises(ProblemError, match=words):
        cases_of(write(more=f"FAMILIES = {{'mine': lambda x: {function}}}")).families()


@pytest.mark.parametrize(
    ("inputs", "more"),
    [
        ("FAMILIES['normal'](n, 8)", "FAMILIES = {'normal': torch.randn}"),
        ("torch.randn(n, 8)", "FAMILIES = ['llama', 'qwen']\nAS_DRAWN = True"),
        ("torch.randn(n, len(AS_DRAWN))", "AS_DRAWN = ['red', 'green']"),
        ("torch.randn(n, 8)", "from subprocess import check_output"),
        ("torch.randn(n, 8)", "def check_output(a, b, tolerance): assert (a - b).abs().max() < tolerance"),
        ("torch.randn(*SHAPE)", "SHAPE = (16, 8)"),
        ("torch.randn(n, 8)", "CONSTANTS = ['pi', 'e']\nGRADIENTS = 'sobel'\nPEERS = {'first': 'alpha'}"),
        ("torch.randn(n, 8)", "OUTPUT = 'out.png'\nCONSTANT = 3\nSHAPE = (4, 4)\ndef check_outputs(a, b): ..."),
    ],
)
def test_an_older_file_may_use_these_names_for_something_else(write, inputs, more):
    cases = cases_of(write(inputs=inputs, more=more))
    assert names(cases) == ["large", "offset", "negative", "small", "zeros"] and not cases.problem.decides_integers
    assert not (cases.problem.constants or cases.problem.gradients or cases.problem.contestants().peers)


def test_a_declaration_of_another_form_gets_a_note(write):
    assert cases_of(write(more="FAMILIES = [abs]")).notes == [
        "FAMILIES is ignored, as it is not a dict of functions by name."
    ]
    assert "GRADIENTS is ignored" in cases_of(write(more="GRADIENTS = ['input']")).notes[0]
    with pytest.raises(ProblemError, match="GRADIENTS names 'wieght'"):
        cases_of(write("return weight * 2", more="GRADIENTS = ['wieght']", parameters="weight"))


def test_declarations_may_share_a_line(write):
    more = "GRADIENTS, CONSTANTS = ['x'], ['weight']"
    problem = cases_of(write("return x * weight", "torch.randn(n, 8), torch.randn(8)", more, "x, weight")).problem
    assert (list(problem.gradients), len(problem.constants)) == (["x"], 1)


def test_packed_inputs_of_one_length_get_the_upstream_gradient_of_their_own_shape(write):
    more = "GRADIENTS = ['x']\nTEST_SHAPES = [{'n': 4}, {'n': 8}]"
    inputs = "torch.randn(32, 8), torch.arange(32) % n"
    cases = cases_of(write("return torch.zeros(int(ids.max()) + 1, 8).index_add(0, ids, x)", inputs, more, "x, ids"))
    assert refusal_of(cases, cases.problem.reference) is None


def test_the_published_check_derives_nothing(write, monkeypatch):
    monkeypatch.delattr("problems.importers.judged.families.roles_of")
    assert cases_of(write(), check="published").families() == []


def test_a_large_answer_is_kept_as_a_sample_but_any_nan_shows(write, monkeypatch):
    monkeypatch.setattr(accuracy, "_SAMPLE", 100)
    cases = cases_of(write(inputs=X))
    large = cases.families()[0]

    def one_nan(data):
        output = data[0] * 2
        output[0, 1] = math.nan
        return output

    assert cases.oracle.expected(large).size() <= 400
    assert complaint(cases.oracle, large, lambda data: data[0] * 2) is None
    assert "1 of 1,024 elements" in complaint(cases.oracle, large, one_nan)
    assert "are off" in complaint(cases.oracle, large, lambda data: data[0].clamp(max=100) * 2)


def test_a_family_that_cannot_be_shown_fair_is_no_longer_claimed(write, monkeypatch):
    cases = cases_of(write())
    large = cases.families()[0]
    monkeypatch.setattr(cases.problem, "truth", lambda data: None)  # as when memory runs out
    assert complaint(cases.oracle, large, lambda data: data[0]) is None
    assert "large" not in cases.rules().families and '"large" is not checked' in cases.notes[-1]


def test_families_that_there_was_no_time_for_are_named(write, monkeypatch):
    monkeypatch.setattr(fairness, "_SECONDS", -1)
    cases = cases_of(write())
    assert cases.families() == [] and "Not checked: large, offset" in cases.notes[-1]
