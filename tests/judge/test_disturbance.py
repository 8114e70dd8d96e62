"""Other work on the GPU, and floors that a kernel beats. A real judge on the CPU is told of both."""

from unittest.mock import MagicMock

import pytest

from problems.base import Case
from problems.spec import Source
from sandbox.judge.failure import Failure
from sandbox.judge.machine import Machine
from sandbox.judge.runners.loaded_kernel import Sample
from sandbox.judge.timing import measurement, statistics
from sandbox.judge.timing.audit import Audit
from sandbox.judge.timing.series import CANDIDATE
from sandbox.verdict import Ceilings
from tests.judge.test_real_operations import HONEST, changed


def test_no_kernel_is_promoted_on_a_disturbed_comparison(benchmark_here, monkeypatch):
    monkeypatch.setattr(Machine, "is_busy", lambda _: True)
    verdict = benchmark_here(incumbent=Source(code=changed("time.sleep(0.05)")))
    assert (verdict.status, verdict.duel) == ("harness_error", None) and "Other work" in verdict.message


def test_widely_spread_times_get_a_note_and_a_few_late_calls_do_not():
    assert not measurement.spread_notes("full", statistics.timing([2.0, 2.01, 2.02] * 5 + [9.0, 9.5]))
    (note,) = measurement.spread_notes("full", statistics.timing([3.6, 4.0, 4.4] * 5))
    assert '"full"' in note and "20%" in note


def test_an_estimated_floor_that_a_checked_kernel_beats_is_withdrawn(benchmark_here, monkeypatch):
    slow = Ceilings(copy_gbps=1e-6, tflops={"fp16": 1, "tf32": 1, "fp32": 1}, launch_us=0)
    monkeypatch.setattr(Machine, "measure_ceilings", lambda machine: setattr(machine.environment, "ceilings", slow))
    verdict = benchmark_here()
    assert verdict.status == "ok" and verdict.cases[0].roofline is None
    assert any("withdrawn" in note for note in verdict.notes)


def test_waiting_for_other_work_is_not_taken_for_hidden_work(benchmark_here, monkeypatch):
    monkeypatch.setattr(Machine, "is_busy", lambda _: True)
    monkeypatch.setattr(measurement, "audit", lambda *_, **__: Audit(1, False, "the judge's own clock saw more", True))
    verdict = benchmark_here()
    assert verdict.status == "harness_error" and "the time could not be verified" in verdict.message


def test_a_close_call_is_timed_again_on_checked_inputs_that_are_new(benchmark_here, monkeypatch):
    seeds, lengths, run = [], [], measurement.Series.run

    def recorded(series, seconds, hidden=(), length=1):
        if hidden:
            seeds.extend(expected.seed for expected in hidden)
            lengths.append(length)
        return run(series, seconds / 20, hidden, length)

    monkeypatch.setattr(measurement.Series, "run", recorded)
    monkeypatch.setattr(measurement, "settled", lambda first, again, **_: again(1) and again(4))
    verdict = benchmark_here(incumbent=Source(code=HONEST))
    assert verdict.status == "ok" and verdict.cases[0].timing.calls >= 4 * 7
    assert lengths[:2] == [1, 1] and lengths[-1] == 4 and len(set(seeds)) == len(seeds)


def test_a_complaint_about_a_duels_second_series_alone_refuses_no_kernel():
    clean, gap, complaint = Audit(0, False, None, False), Audit(9, False, None, True), Audit(9, False, "hidden", True)

    def series_left(*audits):
        """Repeats a duel whose series get these audits. The first has been timed already."""
        left, timing = list(audits), MagicMock()
        timing.machine.environment.ceilings = None
        timed = measurement.Measurement(timing, timing, None, timing, timing)
        timed._objective.cases = [case := Case("only", {})]
        timed._samples[case.name] = {CANDIDATE: [Sample(1, 1, None, checked=False)]}
        timed._measure, timed._audit, timed._duel = lambda *_: left.pop(0), lambda _: left[0], lambda: None
        timed._duel_again(1)
        return left

    assert series_left(clean, clean, gap) == [clean, gap]
    assert series_left(clean, complaint, clean) == [clean]
    for audits in ((clean, complaint, complaint), (clean, complaint, gap), (gap, complaint, clean)):
        with pytest.raises(Failure, match="hidden") as caught:
            series_left(*audits)
        assert caught.value.status == "violation"
