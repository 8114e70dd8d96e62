"""Diagnosing a whole call, and scoring predictions. The verdicts here are made up to isolate one rule each."""

import pytest

from agent.diagnosis import Diagnosis, diagnose, score
from agent.diagnosis.coverage import all_kernels
from sandbox.verdict import (
    CaseResult,
    CompiledKernel,
    Duel,
    KernelProfile,
    Launch,
    Profile,
    Ratio,
    Roofline,
    Verdict,
)


def verdict(time_ms, profile=None, floor_ms=None, estimated=False, bound="memory", unit="fp32", **fields):
    roofline = floor_ms and Roofline(
        flops=1,
        floor_flops=1,
        bytes_needed=2**20,
        floor_ms=floor_ms,
        share=floor_ms / time_ms,
        bound=bound,
        unit=unit,
        estimated=estimated,
    )
    case = CaseResult(name="case", time_ms=time_ms, roofline=roofline)
    return Verdict(status="ok", time_ms=time_ms, profile=profile, cases=[case], **fields)


def traced(count, each_us, every_us):
    launches = [Launch(name="step(float*)", start_us=i * every_us, duration_us=each_us) for i in range(count)]
    return Profile(source="timeline", timeline=launches, note="ncu was refused.")


def counted(*metrics):
    kernels = [KernelProfile(name=f"k{i}", duration_us=1000 - i, metrics=own) for i, own in enumerate(metrics)]
    return Profile(source="ncu", kernels=kernels)


def test_gaps_between_launches_are_launch_overhead():
    diagnosis = diagnose(verdict(2.0, traced(100, 6, 20)))
    assert diagnosis.limit == "launch_overhead"
    assert "100 launches" in diagnosis.headline


def test_gaps_that_only_tracing_made_are_not():
    assert diagnose(verdict(2.0, traced(10, 199, 900))).limit == "unknown"


def test_a_traced_call_that_ran_faster_than_the_timed_one_has_no_gaps():
    assert diagnose(verdict(2.0, traced(1, 900, 0))).findings == []


@pytest.mark.parametrize(
    ("bound", "unit", "limit"),
    [
        ("memory", "fp32", "dram_bandwidth"),
        ("arithmetic", "fp16", "tensor_cores"),
        ("arithmetic", "fp32", "arithmetic"),
    ],
)
def test_near_the_floor_the_roofline_decides_without_counters(bound, unit, limit):
    diagnosis = diagnose(verdict(1.0, traced(1, 995, 0), floor_ms=0.85, bound=bound, unit=unit))
    assert (diagnosis.limit, diagnosis.kernels[0].limit) == (limit, limit)
    assert "85%" in diagnosis.headline


def test_far_from_the_floor_it_says_what_is_missing():
    diagnosis = diagnose(verdict(1.0, traced(1, 995, 0), floor_ms=0.1))
    assert diagnosis.limit == "unknown"
    assert "dram_throughput" in diagnosis.missing
    assert diagnosis.note == "ncu was refused."


def test_the_compilers_spills_stand_in_for_counters():
    compiled = [CompiledKernel(name="step", spill_bytes=1024)]
    assert diagnose(verdict(1.0, traced(1, 995, 0), floor_ms=0.1, compiled=compiled)).limit == "local_memory"


@pytest.mark.parametrize("estimated", [False, True])
def test_bytes_moved_are_held_against_bytes_needed(estimated):
    traffic = {"dram_throughput": 90, "dram_read": 2**21, "dram_write": 2**20}
    diagnosis = diagnose(verdict(2.0, counted(traffic, traffic), floor_ms=0.3, estimated=estimated))
    assert "6.0 times" in diagnosis.findings[0].because
    assert ("estimated" in diagnosis.findings[0].because) == ("estimated floor" in diagnosis.roofline) == estimated
    assert Diagnosis.model_validate_json(diagnosis.model_dump_json()) == diagnosis


def partly_counted(*traced_names):
    profile = counted({"dram_throughput": 90, "dram_read": 2**22, "dram_write": 0})
    profile.timeline = [Launch(name=name, start_us=1000 * i, duration_us=1000) for i, name in enumerate(traced_names)]
    return diagnose(verdict(len(traced_names), profile, floor_ms=0.3))


def test_traffic_of_repeats_that_were_not_counted_is_labelled_as_extrapolated():
    diagnosis = partly_counted("k0(float*)", "k0(float*)", "k0(float*)")
    assert "about 12 MiB through DRAM (extrapolated" in diagnosis.roofline
    assert diagnosis.kernels[0].launches == 3


def test_a_long_kernel_that_ncu_never_reached_still_comes_first():
    diagnosis = partly_counted("k0", "late", "late")
    assert [(kernel.name, kernel.limit) for kernel in diagnosis.kernels] == [
        ("late", "unknown"),
        ("k0", "dram_bandwidth"),
    ]
    assert "moves" not in diagnosis.roofline


def test_a_librarys_kernel_that_ncu_never_reached_does_not_speak_for_the_call():
    profile = counted({"dram_throughput": 90})
    profile.timeline = [
        Launch(name="k0", start_us=0, duration_us=1000),
        Launch(name="nvjet", start_us=1000, duration_us=2000, library=True),
    ]
    diagnosis = diagnose(verdict(3, profile))
    assert (diagnosis.limit, diagnosis.kernels[0].name) == ("dram_bandwidth", "nvjet")
    assert "a library's kernel" in diagnosis.kernels[0].findings[0].because


def test_a_cut_timeline_speaks_only_of_its_own_launches():
    profile = traced(100, 6, 20)
    profile.launches = 5000
    diagnosis = diagnose(verdict(100.0, profile))
    assert diagnosis.limit == "launch_overhead"
    assert "first 100 of 5,000 launches" in diagnosis.headline


def test_nothing_measured_gives_no_diagnosis():
    assert diagnose(Verdict(status="ok")) is None
    assert diagnose(Verdict(status="wrong", profile=traced(1, 5, 0))) is None


@pytest.mark.parametrize(
    ("predicted", "measured", "result"),
    [
        (5, 5.5, "confirmed"),
        (5, 8, "partly"),
        (5, 2, "partly"),
        (9, 9.7, "partly"),  # close in time, but under half of the gain
        (9.5, 9.9, "refuted"),  # close in time, but no gain
        (5, 12, "refuted"),
        (11, 11.5, "confirmed"),  # a step that expected to lose
        (None, 5, "untested"),
        (float("nan"), 5, "untested"),
    ],
)
def test_predictions_are_held_against_the_measurement(predicted, measured, result):
    assert score(predicted, None, verdict(10), verdict(measured)).result == result


def test_a_small_gain_counts_when_the_duel_shows_it():
    duel = Duel(incumbent_ms=10, ratio=Ratio(value=1.015, low=1.012, high=1.018), promoted=True)
    assert score(9.8, None, verdict(10), verdict(9.85, duel=duel)).result == "confirmed"


def test_a_parent_whose_recorded_time_was_disturbed_counts_with_its_time_in_the_duel():
    duel = Duel(incumbent_ms=8, ratio=Ratio(value=1.0, low=0.99, high=1.01), promoted=False)
    outcome = score(7, None, verdict(12), verdict(8, duel=duel))
    assert outcome.before_ms == 8
    assert "from 8 ms" in outcome.summary and "12 ms is on record" in outcome.summary
    assert score(7, None, verdict(12), verdict(8, duel=duel), dueled_parent=False).before_ms == 12


def test_the_duel_outweighs_a_drift_between_runs():
    duel = Duel(incumbent_ms=9, ratio=Ratio(value=1.0, low=0.99, high=1.01), promoted=False)
    assert score(9, None, verdict(10), verdict(9, duel=duel)).result == "refuted"
    assert score(9, None, verdict(10), verdict(9, duel=duel), dueled_parent=False).result == "confirmed"


def test_a_failed_kernel_leaves_its_hypothesis_untested():
    assert score(5, "dram_read", verdict(10), Verdict(status="wrong")).result == "untested"
    assert score(5, None, None, None).result == "untested"


@pytest.mark.parametrize(
    "blamed", ["dram_throughput", "DRAM_Throughput is 90%, so occupancy is no matter", "dram_bandwidth"]
)
def test_the_blamed_counter_is_shown_before_and_after(blamed):
    before, after = (verdict(ms, counted({"dram_throughput": share})) for ms, share in ((10, 90), (5, 40)))
    outcome = score(5, blamed, before, after)
    assert (outcome.counter, outcome.counter_before, outcome.counter_after) == ("dram_throughput", 90, 40)
    assert "from 90.0% to 40.0%" in outcome.summary


def test_counts_are_of_the_whole_call_so_that_fusing_shows():
    before, after = counted({"dram_read": 5}, {"dram_read": 4}), counted({"dram_read": 6})
    outcome = score(5, "dram_read", verdict(10, before), verdict(5, after))
    assert (outcome.counter_before, outcome.counter_after) == (9, 6)


def test_different_gpus_are_not_compared():
    assert score(5, None, verdict(10, device="A100"), verdict(5, device="H100")).before_ms is None


def test_a_blamed_count_is_of_the_whole_call_and_says_when_it_is_extrapolated():
    kernel = KernelProfile(name="step(float*)", launches=2, duration_us=20, metrics={"dram_read": 8})
    long_call = Profile(source="ncu", kernels=[kernel], timeline=traced(10, 10, 10).timeline, launches=50)
    before, after = verdict(5, long_call), verdict(1, counted({"dram_read": 6}))
    outcome = score(1, "dram_read", before, after)
    assert (outcome.counter_before, outcome.counter_after) == (200, 6)
    assert "extrapolated" in outcome.summary
    assert score(1, "launches", before, after).counter_before == 50
    assert "extrapolated" not in score(1, "dram_read", after, after).summary


@pytest.mark.parametrize(
    ("counted", "times"),
    [("axis<1>", {"axis<1>": 10, "axis<2>": 30, "last": 20}), ("axis<(int)1>", {"axis<(int)1>": 20, "last": 20})],
)
def test_a_template_s_instances_stand_for_each_other_only_if_the_tools_spell_them_differently(counted, times):
    traced = [("void axis<1>(float*)", 10), ("void axis<2>(float*)", 30), ("last(float*)", 20)]
    timeline = [Launch(name=name, start_us=0, duration_us=us) for name, us in traced]
    profile = Profile(source="ncu", kernels=[KernelProfile(name=counted, duration_us=10)], timeline=timeline)
    assert {covered.kernel.name: covered.duration_us for covered in all_kernels(profile)} == times
