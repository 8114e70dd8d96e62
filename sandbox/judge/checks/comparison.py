"""Is this output right? Structure first, then values by the equal-work rule or by the published tolerance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from problems.base import FEW_FLIPS, Case, Data, Tolerance, is_inexact
from sandbox.judge.cases.fairness import second_look
from sandbox.judge.cases.oracle import Expected, Leaves, Oracle, leaves_of
from sandbox.judge.checks import mismatch
from sandbox.judge.checks.accuracy import beyond, count_of, error_of, is_finite, scale_of, thinned
from sandbox.judge.runners.replies import Output
from sandbox.judge.runners.shared_buffers import SharedBuffers
from sandbox.runner import tree
from sandbox.verdict import Accuracy

_ROUNDING = 0.05  # an error below this share of the output's size is a matter of precision, not of indexing
_NOT_LOCAL = "The error as a whole is small, but that of large values has spread to places far from them."
_FAMILY_FAULT = " Either precision is lost, or the kernel ignores what this family changes."


@dataclass(frozen=True)
class Comparison:
    complaint: str | None = None  # None if the output is right
    accuracy: Accuracy | None = None


def least_accurate(*found: Accuracy | None) -> Accuracy | None:
    """The one that uses most of the error that it is allowed."""
    return max(filter(None, found), key=lambda each: each.relative_l2 / each.allowed_l2, default=None)


def structure_complaint(structure: Data, outputs: Sequence[Output], device: str) -> str | None:
    wanted = list(tree.leaves(structure))
    if [path for path, _ in wanted] != [output.path for output in outputs]:
        names = [", ".join(f"output{path}" for path in paths[:6]) or "nothing" for paths in (
            [output.path for output in outputs], [path for path, _ in wanted])]  # fmt: skip
        return f"the kernel returned {names[0]}, where the problem has {names[1]}"
    for (path, leaf), output in zip(wanted, outputs, strict=True):
        if isinstance(leaf, torch.Tensor) != (output.kind == "Tensor"):
            if path.startswith("['grad ") and output.kind == "NoneType":
                return f"autograd found no output{path}: the result must be differentiable by that argument"
            return f"output{path} is a {output.kind}, not a {type(leaf).__name__}"
        if isinstance(leaf, torch.Tensor):
            for what, got, due in (
                ("shape", output.shape, list(leaf.shape)),
                ("dtype", output.dtype, tree.dtype_name(leaf.dtype)),
                ("device", output.device, device),
            ):
                if got != due:
                    return f"output{path} has {what} {got}, not {due}"
            if len(output.stride) != leaf.dim() or not tree.is_dense(output.shape, output.stride):
                return f"output{path} has impossible strides"
    return None


def bytes_of(structure: Data) -> int:
    return sum(tree.aligned(leaf.nbytes) for _, leaf in tree.leaves(structure) if isinstance(leaf, torch.Tensor))


def read_output(structure: Data, outputs: Sequence[Output], buffers: SharedBuffers) -> Leaves:
    """The output of the last call, whose structure has been checked."""
    found: Leaves = {}
    offset = 0
    for (path, leaf), output in zip(tree.leaves(structure), outputs, strict=True):
        found[path] = output.value
        if isinstance(leaf, torch.Tensor):
            found[path] = buffers.output(offset, leaf.dtype, output.shape, output.stride).contiguous()
            offset += tree.aligned(leaf.nbytes)
    return found


def _value_complaint(path: str, got: Any, wanted: Any) -> str | None:
    numbers = isinstance(got, int | float) and isinstance(wanted, float)
    same = math.isclose(got, wanted, rel_tol=1e-5, abs_tol=1e-8) if numbers else got == wanted
    return None if same or type(wanted) not in tree.PLAIN else f"output{path} is {got!r}, not {wanted!r}"


def _locator(oracle: Oracle, path: str) -> Callable[[Sequence[int]], str]:
    return lambda index: (f"output{path} " if path else "") + oracle.problem.locate(index)


def _rounding_complaint(
    oracle: Oracle, expected: Expected, path: str, ours: torch.Tensor, wanted: torch.Tensor, data: Callable[[], Data]
) -> str | None:
    """For integers and 8-bit floats. Where rounding decides them, a few may be one step off, but never most."""
    tolerance, locate, count = oracle.problem.integer_tolerance(wanted), _locator(oracle, path), wanted.numel()
    excused = count * expected.leeway.strays.get(path, 0) if expected.leeway else 0
    if ours.is_floating_point():
        kind, step = "8-bit floats", "one step"
    else:
        kind, step = "Integer outputs", f"{tolerance.atol:g}"
    if count_of(mask := beyond(ours, wanted, tolerance)) > excused:
        rule = f"may be off by {step}" if tolerance.atol else "must be exact"
        return f"{mismatch.describe(ours, wanted, mask, locate)}. {kind} {rule}."
    if not tolerance.atol:
        return None
    flipped = count_of(mask := beyond(ours, wanted, Tolerance(0, 0))) - excused
    if flipped <= _few(count, FEW_FLIPS):
        return None
    with oracle.lock:
        share = oracle.problem.flip_share(data())
    if flipped <= _few(count, share):
        return None
    where = mismatch.describe(ours, wanted, mask, locate)
    return f"{where}. {kind} may be off by {step} only where rounding is a close call, in about {share:.0%} at most."


def _few(count: int, share: float) -> float:
    """That share of `count`, and what chance adds to it."""
    return max(1, min(count / 2, count * share + 4 * math.sqrt(count * share)))


def _float_comparison(
    oracle: Oracle, expected: Expected, path: str, ours: torch.Tensor, true: torch.Tensor
) -> Comparison:
    case, scale, allowed = expected.case, expected.scales[path], oracle.allowed(expected, path, ours.dtype)
    error, locate, accuracy = error_of(ours, true, scale), _locator(oracle, path), None
    if math.isfinite(error.l2):
        accuracy = Accuracy(
            case=label(expected),
            relative_l2=error.l2,
            allowed_l2=allowed.l2,
            worst=error.worst * scale.rms,
            allowed_worst=allowed.worst * scale.rms,
        )
    if error.within(allowed):
        local = oracle.problem.local_tolerance(case, true)
        if local is not None and (mask := (ours - true).abs_() > local).any():
            return Comparison(f"{mismatch.describe(ours, true, mask, locate)}. {_NOT_LOCAL}", accuracy)
        return Comparison(None, accuracy)
    mask = beyond(ours, true, Tolerance(0, allowed.worst * scale.rms))
    text = f"relative L2 error {error.l2:.2g} against the float64 truth, where {allowed.l2:.2g} is allowed"
    joint = ", but" if error.l2 <= allowed.l2 else ";"
    text += f"{joint} {mismatch.describe(ours, true, mask, locate)}." if mask.any() else "."
    if error.worst < _ROUNDING * max(1, scale.peak / scale.rms) and error.l2 > allowed.l2:
        if case.family == "plain":
            may_be_tf32 = ours.dtype == torch.float32 and oracle.problem.cost(case).unit != "fp32"
            text += mismatch.likely_cause(ours, true, has_products=may_be_tf32)
        elif not expected.leeway:
            text += _FAMILY_FAULT
    return Comparison(text, accuracy)


def _checker_complaint(oracle: Oracle, expected: Expected, got: Leaves, data: Callable[[], Data]) -> str | None:
    if not oracle.problem.decides_integers:
        return None
    with oracle.lock:
        reason = oracle.problem.check_output(data(), _as_tree(oracle, expected, got))
    return reason and f"the problem's check_output says: {reason}"


def _as_tree(oracle: Oracle, expected: Expected, got: Leaves) -> Data:
    return tree.mapped(oracle.structure(expected.case), lambda path, _: got[path])


def _is_left_to_checker(oracle: Oracle, output: torch.Tensor) -> bool:
    return oracle.problem.decides_integers and not (output.is_floating_point() or output.is_complex())


def by_equal_work(oracle: Oracle, expected: Expected, got: Leaves, data: Callable[[], Data]) -> Comparison:
    assert expected.truth is not None
    found = Comparison()
    for path, true in expected.truth.items():
        if not isinstance(ours := got[path], torch.Tensor):
            found = replace(found, complaint=_value_complaint(path, ours, true))
        elif is_inexact(ours):
            own = _float_comparison(oracle, expected, path, ours, true)
            found = own if own.complaint else Comparison(None, least_accurate(found.accuracy, own.accuracy))
        elif not _is_left_to_checker(oracle, ours):
            found = replace(found, complaint=_rounding_complaint(oracle, expected, path, ours, true, data))
        if found.complaint:
            break
    return found


def on_hard_input(oracle: Oracle, expected: Expected, got: Leaves, data: Callable[[], Data]) -> Comparison:
    """A quick look at a sample can pass a kernel. Only the whole output, after a second look, can refuse it."""
    assert expected.leeway is not None
    if expected.leeway.is_void:
        return Comparison()
    refusal = None if expected.leeway.waives_checker else _checker_complaint(oracle, expected, got, data)
    if not refusal and all(is_finite(got[path]) for path in expected.leeway.finite):
        sample = {path: thinned(leaf) if torch.is_tensor(leaf) else leaf for path, leaf in got.items()}
        if not (found := by_equal_work(oracle, expected, sample, data)).complaint:
            return found
    if (whole := second_look(oracle, expected)) is None:
        return Comparison()
    found = by_equal_work(oracle, whole, got, data)
    return found if expected.leeway.waives_checker else replace(found, complaint=found.complaint or refusal)


def by_tolerance(oracle: Oracle, expected: Expected, got: Leaves, data: Callable[[], Data]) -> Comparison:
    """An element may also be within the tolerance of the truth, as the reference has its own error.

    On a published case, that is so only where the problem `accepts_truth`: a publisher's checker would not.
    """
    assert expected.reference is not None
    problem, truth = oracle.problem, expected.truth
    with oracle.lock:
        own = problem.published_check(data(), _as_tree(oracle, expected, got))
    if own is not None:
        return Comparison(None if own[0] else f"the problem's own checker says: {own[1][:1500] or 'wrong'}")
    for path, wanted in expected.reference.items():
        if not isinstance(wanted, torch.Tensor):
            if complaint := _value_complaint(path, got[path], wanted):
                return Comparison(complaint)
        elif _is_left_to_checker(oracle, wanted):
            continue
        elif not is_inexact(wanted) and (problem.integer_slack or wanted.is_floating_point()):
            if complaint := _rounding_complaint(oracle, expected, path, got[path], wanted, data):
                return Comparison(complaint)
        elif (mask := beyond(got[path], wanted, tolerance := problem.tolerance(wanted))).any():
            if truth is None and problem.accepts_truth and is_inexact(wanted):
                with oracle.lock:
                    exact = problem.truth(data())
                truth = None if exact is None else leaves_of(exact)
            if truth is None or (mask := mask & beyond(got[path], truth[path], tolerance)).any():
                where = mismatch.describe(got[path], wanted, mask, _locator(oracle, path))
                text = f"{where} (published tolerance: rtol {tolerance.rtol:.3g}, atol {tolerance.atol:.3g})."
                return Comparison(text + (_beside_reference(got[path], wanted, truth[path]) if truth else ""))
    return Comparison()


def _beside_reference(ours: torch.Tensor, reference: torch.Tensor, true: torch.Tensor) -> str:
    """So that a reader can tell a fault from the tail of ordinary rounding."""
    if not is_inexact(true):
        return ""
    scale = scale_of(true)
    own, theirs = (error_of(each, true, scale).l2 for each in (ours, reference))
    return f" Against float64, that output's relative L2 error is {own:.2g}, and the reference's is {theirs:.2g}."


def compare(oracle: Oracle, expected: Expected, got: Leaves, data: Callable[[], Data]) -> Comparison:
    """By the published tolerance where the oracle kept the reference for it, and otherwise by equal work."""
    with torch.no_grad():
        if expected.leeway:
            found = on_hard_input(oracle, expected, got, data)
        else:
            found = (by_equal_work if expected.reference is None else by_tolerance)(oracle, expected, got, data)
            found = replace(found, complaint=found.complaint or _checker_complaint(oracle, expected, got, data))
        if found.complaint and expected.case.family != "plain":
            return replace(found, complaint=f"{found.complaint}{_about_family(oracle, expected.case)}")
        return found


def _about_family(oracle: Oracle, case: Case) -> str:
    problem = oracle.problem
    with oracle.lock:
        described = {family.name: family.description for family in problem.hard_inputs(case)}
        description, remedy = (
            described.get(case.family) or problem.describe_family(case.family),
            problem.family_remedy(case),
        )
    return (f' The family "{case.family}": {description}.' if description else "") + (f" {remedy}" if remedy else "")


def label(expected: Expected) -> str:
    case = expected.case
    return case.name if case.family in ("plain", case.name) else f"{case.name}, {case.family}"
