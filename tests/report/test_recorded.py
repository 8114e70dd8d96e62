"""Reports on profiles and notes as a real GPU leaves them: long calls, cut timelines, many sessions."""

from pathlib import Path

import pytest

from agent.report import counters
from agent.report.document import Figure, Heading
from agent.text import size, times
from agent.worklog import events as ev
from sandbox import verdict as v
from tests.report import sessions
from tests.report.reading import document, words
from tests.report.sessions import GPU, Recording, timed

LOGS = Path(__file__).parents[2] / "logs"


def long_call(ms, made):
    """Two launches were counted, at 1 GiB each, and ten were traced."""
    kernel = v.KernelProfile(name="stage", launches=2, duration_us=20, metrics={"dram_read": 2.0**31, "dram_write": 0})
    timeline = [v.Launch(name="stage", start_us=10 * i, duration_us=10) for i in range(10)]
    return timed(ms, profile=v.Profile(source="ncu", kernels=[kernel], timeline=timeline, launches=made))


def test_totals_are_the_whole_calls_in_the_table_and_the_outcome(tmp_path):
    log = Recording(tmp_path).start(long_call(90, made=500)).attempt(long_call(3, made=10), counter="dram_read")
    assert counters.reading(log.session.steps[0], "dram_read") == 500 * 2**30
    said = words(document(log.stop()))
    assert "DRAM_Read\n500 GiB\n10 GiB\n50× less" in said
    assert "DRAM_Read, went from 500 GiB to 10 GiB" in said


def test_totals_say_which_kernels_they_lack(tmp_path):
    verdict = long_call(90, made=11)
    verdict.profile.timeline.append(v.Launch(name="last", start_us=100, duration_us=1))
    assert "Totals leave out 1 kernel" in words(document(Recording(tmp_path).start(verdict).stop()))


def test_ceilings_that_were_measured_after_the_session_began_are_given(tmp_path):
    log = Recording(tmp_path, environment=GPU.model_copy(update={"ceilings": None})).start(timed(12))
    assert f"{GPU.ceilings.copy_gbps:,.0f} GB/s for a copy" in words(document(log.stop()))


def test_a_long_caveat_ends_at_a_clause(tmp_path):
    note = "a peer is wrong, " + "in one place, " * 20 + "and at index 7 of"
    said = words(document(Recording(tmp_path).start(timed(12, notes=[note])).stop()))
    assert "in one place…" in said
    assert "7 of." not in said


def test_a_single_reply_reads_as_one_and_keeps_its_paragraphs(tmp_path):
    log = Recording(tmp_path).start(timed(12)).attempt(timed(3.1))
    log.log.append(ev.Reflected(text="What\nworked.\n\nWhat is left.", model="m"))
    said = words(document(log.stop()))
    assert "The model's one reply set a new best time" in said
    assert "prediction was confirmed: 3 ms, against 3.1 ms measured" in said
    assert "“What worked.\n\nWhat is left.”" in said


def test_sessions_print_the_text_that_their_prompts_share_once(tmp_path):
    said = words(document(sessions.typical(tmp_path / "a"), sessions.typical(tmp_path / "b")))
    assert said.count(sessions.OPENING.strip()) == 1
    assert "as for the shared opening of session 1" in said


@pytest.mark.parametrize(("ratio", "shown"), [(0.0068, "0.0068x"), (0.057, "0.057x"), (0.5, "0.50x"), (0, "0.00x")])
def test_a_small_ratio_keeps_two_figures(ratio, shown):
    assert times(ratio) == shown


def test_terabytes_have_a_unit():
    assert size(20_480 * 2**30) == "20 TiB"


def test_the_shipped_sessions_make_one_hand_in():
    shipped = sorted(events.parent for events in LOGS.glob("h100-*/events.jsonl"))
    doc = document(*shipped)
    said = words(doc)
    assert f"Part 1 ({len(shipped)})" in [block.short for block in doc.blocks if isinstance(block, Heading)]
    assert said.count("GB/s for a copy") >= 1
    assert all(f"Part 1: the steps taken in session {number + 1}" in said for number in range(len(shipped)))


def test_a_long_call_is_drawn_at_its_own_traffic_on_the_roofline(tmp_path):
    path = Recording(tmp_path).start(long_call(90, made=500)).attempt(long_call(3, made=10)).stop()
    figure = next(
        block for block in document(path).blocks if isinstance(block, Figure) and "Roofline" in words(block.caption)
    )
    before, after = figure.draw.args[0]
    assert after.intensity == pytest.approx(50 * before.intensity)
    assert "Step 0's traffic is extrapolated" in words(figure.caption)


def test_a_start_that_was_judged_before_a_waiting_reply_is_no_gain_over_it(tmp_path):
    log = Recording(tmp_path, environment=sessions.CPU).start(sessions.untimed()).attempt(None)
    log.move_to(GPU)
    log.start(timed(12))._judge(1, timed(3), log.session.steps[1].hypothesis)
    doc = document(log.stop())
    assert "The only gain was 4.00× at step 1" in words(doc) and "went from 12 ms to 3 ms" in words(doc)
    chart = next(block for block in doc.blocks if isinstance(block, Figure))
    assert [point.promoted for point in chart.draw.args[0]] == [True, False]


def test_a_kernel_that_was_carried_to_the_last_machine_is_named():
    said = words(document(next((LOGS / "h100-llama-training").glob("llama_decoder_layer-*"))))
    assert "Step 7 is the kernel of step 6, measured again" in said and "No change was tried" not in said
