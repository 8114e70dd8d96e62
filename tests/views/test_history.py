"""`agent show` and `agent replay`."""

import re
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from sandbox.verdict import Duel, Ratio
from tests.loop.sessions import SessionBuilder, sample_session
from tests.loop.verdicts import kernel, timed_verdict
from tests.views.models import HOSTILE, judged, sessions

EVERYTHING = ("--prompts", "--diffs", "--code", "--results")


@pytest.fixture
def sample():
    return sample_session(Path("logs"), HOSTILE).path


def test_show_gives_each_steps_prediction_outcome_and_diagnosis(agent, sample):
    out = agent("show", sample).out
    fourth = " ".join(out[out.index("step 4:") : out.index("step 5:")].split())
    for part in ("prediction 2.46 ms, from 4.1 ms", "ok: 4.6 ms", "outcome refuted", "diagnosis double is limited by"):
        assert part in fourth
    for part in ("rejected it: Keep it in float32.", "Hint: Try wider loads.", "step 9: by the user"):
        assert part in out


@pytest.mark.parametrize(("again_ms", "is_told"), [(4.0, True), (5.9, False)])
def test_a_best_time_that_a_later_duel_contradicts_gets_a_note(agent, again_ms, is_told):
    duel = Duel(incumbent_ms=again_ms, ratio=Ratio(value=0.5, low=0.4, high=0.6), promoted=False)
    builder = SessionBuilder(Path("logs")).start().step(6.0).step(timed_verdict(8.0).model_copy(update={"duel": duel}))
    assert ("ms when last timed" in agent("show", builder.session.path).out) == is_told


def test_the_json_that_scripts_rely_on(agent, sample):
    shown = agent("show", sample, "--json").json
    expected = {"problem": "toy", "device": "Test GPU", "model": "anthropic:test-model", "stop_reason": "budget"}
    assert shown.items() >= {**expected, "best": 9}.items()
    statuses = ["ok", "ok", "wrong", "ok", "ok", "no_kernel", "duplicate", "rejected", "ok", "ok"]
    assert [(step["index"], step["status"]) for step in shown["steps"]] == list(enumerate(statuses))
    step = shown["steps"][8]
    assert (step["time_ms"], step["speedup"], step["peer_ratio"]) == pytest.approx((2.4, 5, 10 / 2.4))
    assert "Widen the loads" in step["hypothesis"] and "RESULT = 2.4" in step["code"]
    assert [shown["steps"][5][name] for name in ("code", "time_ms", "speedup", "peer_ratio")] == [None] * 4


def test_the_list_survives_a_damaged_session(agent, sample):
    Path("logs/broken").mkdir()
    Path("logs/broken/events.jsonl").write_text("nonsense\nnonsense\n")
    ran = agent("show")
    assert ran.status == 0 and re.search(rf"^{sample} .* 1\.9 ms +6\.32x +stopped: budget$", ran.out, re.MULTILINE)
    assert "logs/broken" in ran.err
    listed = agent("show", "logs", "--json").json
    assert [[entry["session"] for entry in listed[key]] for key in listed] == [[str(sample)], ["logs/broken"]]
    assert "no sessions in elsewhere" in agent("show", "--log-dir", "elsewhere").out


@pytest.mark.parametrize("command", [("show",), ("replay", *EVERYTHING)])
def test_text_stays_text(agent, sample, command):
    out = agent(*command, sample).out
    assert r"[/red] [link=file:///x]y[/link] :smile: \x1b]0;title\x07 \x9b2J \u202e café" in out
    assert not re.search("[\x1b\x07\x9b\u202e]", out)


@pytest.mark.parametrize("results", [(), ("wrong",), ("pending",)])
def test_a_session_with_nothing_to_show_says_so(agent, results):
    builder = SessionBuilder(Path("logs"))
    for result in results:
        builder.start(result)
    path = builder.finish().path
    for ran in (agent("show", path), agent("replay", path, *EVERYTHING)):
        assert ran.status == 0 and "no kernel has passed" in ran.out and f"agent resume {path}" in ran.out
    assert agent("show", path, "--json").json["best"] is None


def test_a_replay_prints_the_long_parts_only_on_request(agent, sample):
    parts = ("The prompt of step 8.", "+RESULT = 2.4", "   4 def custom_kernel", "middle half")
    assert not any(part in agent("replay", sample).out for part in parts)
    for flag, part in zip(EVERYTHING, parts, strict=True):
        out = agent("replay", sample, "--step", 8, flag).out
        assert [each for each in parts if each in out] == [part] and "step 7" not in out
    [step] = agent("replay", sample, "--step", 8, "--json", *EVERYTHING).json["steps"]
    assert (step["prompt"], step["verdict"]["time_ms"]) == (parts[0], 2.4) and parts[1] in step["diff"]


def test_on_a_terminal_a_replay_waits_after_each_step(terminal, sample):
    child = terminal("replay", sample)
    for keys, seen in (("", "Step 1 of 9"), ("8", "Step 8 of 9"), ("p", "The prompt of step 8"), ("b", "Step 7 of 9")):
        child.expect_exact("[q]uit?")
        child.sendline(keys)
        child.expect_exact(seen)
    child.sendline("q")
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--step", 10), "its steps are 0 to 9"),
        (("--on", "local"), "--on goes with --rerun"),
        (("--rerun", "--diffs"), "takes no"),
    ],
)
def test_bad_usage_names_its_cause(agent, sample, arguments, cause):
    ran = agent("replay", sample, *arguments)
    assert ran.status == 2 and cause in ran.err


def test_reading_a_session_imports_no_torch_or_sdk_and_writes_nothing(sample):
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    script = (
        "import sys; from agent.cli import app\n"
        f"for command in (['show'], ['replay', *{EVERYTHING}]): app([*command, sys.argv[1]], standalone_mode=False)\n"
        "print({'torch', 'triton', 'anthropic', 'openai'} & set(sys.modules))"
    )
    ran = subprocess.run([sys.executable, "-c", script, sample], capture_output=True, text=True, check=True)
    assert ran.stdout.endswith("set()\n")
    assert before == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_a_rerun_is_a_new_session_and_runs_nothing_that_had_not_run(agent, sample):
    log = (sample / "events.jsonl").read_bytes()
    ran = agent("replay", sample, "--rerun", "--json")
    assert (ran.status, ran.json["changed"], ran.json["rerun_of"]) == (0, [], sample.name)
    assert [pair["recorded"]["index"] for pair in ran.json["comparison"]] == [0, 1, 2, 3, 4, 8, 9]
    assert ran.json["best"] == 6 and sessions()[1].budget_used == 0
    assert "rejected" not in judged() and (sample / "events.jsonl").read_bytes() == log


def test_a_rerun_flags_a_changed_verdict_and_compares_times_on_one_gpu_only(agent, monkeypatch):
    builder = SessionBuilder(Path("logs")).start().step(8.0, code=kernel(8.0, "LATER = 6.0"))
    path = builder.step(4.0, code=kernel(4.0, "LATER = 'wrong'")).stop().finish().path
    monkeypatch.setenv("LATER", "1")
    ran = agent("replay", path, "--rerun")
    assert ran.status == 1 and "1 of 3 verdicts changed" in ran.out
    assert re.search(r"^1 +ok, 8 ms.*ok, 6 ms.* -25\.0%$", ran.out, re.MULTILINE)
    assert re.search(r"^2 +ok, 4 ms.* wrong .*CHANGED$", ran.out, re.MULTILINE)
    monkeypatch.setenv("GPU_NAME", "Other Test GPU")
    ran = agent("replay", path, "--rerun", "--json")
    assert [pair["time_ratio"] for pair in ran.json["comparison"]] == [None] * 3 and ran.json["changed"] == [2]


def test_a_rerun_can_be_reported_and_branched_from(agent, sample):
    agent("replay", sample, "--rerun")
    rerun = sessions()[1].path
    assert agent("report", rerun, "-o", "report.html").status == 0
    out = agent("optimize", "toy", "--start", f"{rerun}:3", "--model", "manual").out
    assert f"taken from {rerun.name}:3" in out and "step 0: 4.1 ms" in out


def test_a_models_run_is_shown_with_what_assemble_measured(agent):
    out = " ".join(agent("show", Path(__file__).parents[2] / "logs/h100-llama-training").out.split())
    assert "head_loss-" in out and "as fast as Liger with large chunks" in out
