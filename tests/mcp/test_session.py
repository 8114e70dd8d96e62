import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from pypdf import PdfReader

from agent.worklog import events as ev
from sandbox.executors.base import ExecutorError
from tests.loop.fakes import reply
from tests.loop.verdicts import failed_verdict, kernel
from tests.mcp.clients import IDEA, in_process, only_session


def test_a_whole_session_ends_in_a_hand_in_that_counts_the_free_checks(judge, agent):
    with in_process(budget=5, model_label="Some Model", hints=["Try wide loads."]) as call:
        assert "- swiglu: " in call("list_problems")
        assert "5 steps left" in call("open_session", problem="swiglu")
        assert "submit_step" in (rules := call("read_brief", part="problem")) and "SEARCH" not in rules
        assert "Try wide loads." in (task := call("read_brief")) and "read_brief: cuda, triton" in task
        assert "tl.dot" in call("read_brief", part="triton")
        assert call("check_kernel", code=kernel("wrong")).startswith("wrong")
        assert call("check_kernel", code=kernel(3.0)).startswith("ok")
        assert "wrong: the last 3 rows" in call("submit_step", code=kernel("wrong"), **IDEA)
        assert "Repair step 1" in call("read_brief")
        assert "the new best" in call("submit_step", code=kernel(3.0), **IDEA)
        assert "baseline" in call("read_step", detail="verdict")
        assert "## Diagnosis" in call("read_step", detail="profile")
        assert call("read_step", step=1, detail="code") == kernel("wrong")
        assert "no step -1" in call.refused("read_step", step=-1)
        call("finish_session", reflection="Wide loads helped.")
        call("export", file="handin.zip")
        assert "Wrote step 2" in call("export", file="submission.py")

    session = only_session()
    assert [(step.purpose, step.parent) for step in session.steps] == [("start", None), ("optimise", 0), ("repair", 1)]
    assert (session.budget_used, session.stop_reason, session.reflection) == (2, "agent", "Wide loads helped.")
    assert session.best.outcome.predicted_ms == 3.0
    assert "RESULT = 3.0" in Path("out/submission.py").read_text()
    with zipfile.ZipFile("out/handin.zip") as archive:
        text = " ".join(" ".join(page.extract_text() for page in PdfReader(archive.open("handin.pdf")).pages).split())
    assert "2 kernels checked, of which 1 passed" in text and "Some Model through test-agent 1.0" in text
    assert "the briefs that it could read" in text and "was sent for" not in text
    assert "Some Model through" in agent("show").out
    replay = agent("replay", session.path).out
    assert "with Some Model through test-agent 1.0" in replay and "step 2: by Some Model through" in replay


def test_the_command_line_and_the_agent_take_turns(judge, agent):
    with in_process() as call:
        call("open_session", problem="swiglu")
        call("submit_step", code=kernel(6.0), **IDEA)
        Path("reply.md").write_text(reply(5.0))
        assert agent("resume", only_session().path, "--reply", "reply.md", "--hint", "Use TMA.").status == 3
        assert "Use TMA." in call("read_brief")
        Path("out").mkdir()
        Path("out/mine.py").write_bytes(b"\xef\xbb\xbf" + kernel(4.0).encode())
        assert "from step 1" in call("submit_step", file="mine.py", parent=1, **IDEA)
    steps = only_session().steps[1:4]
    assert [step.model for step in steps] == ["test-agent 1.0", "manual", "test-agent 1.0"]
    assert [step.time_ms for step in steps] == [6, 5, 4]


def test_an_agents_step_leaves_the_users_label_for_pasted_replies(judge, agent):
    agent("optimize", "swiglu", "--model", "manual", "--model-label", "Chat Model")
    with in_process() as call:
        call("open_session", session=only_session().name)
        call("submit_step", code=kernel(6.0), **IDEA)
    Path("reply.md").write_text(reply(5.0))
    agent("resume", only_session().path, "--reply", "reply.md")
    assert [step.model for step in only_session().steps[1:3]] == ["test-agent 1.0", "Chat Model"]


def test_with_the_budget_spent_the_rules_can_be_read_and_one_reflection_is_enough(judge, agent):
    with in_process(budget=1) as call:
        call("open_session", problem="swiglu")
        call("submit_step", code=kernel(6.0), **IDEA)
        assert "submit_step" in call("read_brief", part="problem")
        assert "budget is spent" in call.refused("read_brief")
        call("finish_session", reflection="Wide loads helped.")
    assert "closing words" not in agent("replay", only_session().path).out


def test_what_a_kernel_prints_comes_back_as_plain_text(judge):
    printed = failed_verdict("wrong", "off by one").model_copy(update={"output": "\x1b[2Jtile 3\n"})
    with in_process() as call:
        call("open_session", problem="swiglu")
        judge.faults = [printed, printed]
        answers = [call("check_kernel", code=kernel(1.0)), call("submit_step", code=kernel(1.0), **IDEA)]
        answers += [call("read_step", detail="verdict"), call("read_brief")]
    assert all("\\x1b[2Jtile 3" in answer and "\x1b" not in answer for answer in answers)


@pytest.fixture
def stall(judge, monkeypatch):
    """Makes the judge's next job of a mode hang until the judge is closed."""
    closed, modes, run = threading.Event(), [], judge.run

    def stalling(job, on_phase=None):
        if job.mode not in modes:
            return run(job, on_phase)
        modes.clear()
        closed.clear()
        if on_phase:
            on_phase("hanging")
        assert closed.wait(60)
        if on_phase:  # as a real judge may, while it is being ended
            return failed_verdict("crashed", "the process was killed by SIGKILL")
        raise ExecutorError("the judge ended before its verdict")

    monkeypatch.setattr(judge, "run", stalling)
    monkeypatch.setattr(judge, "close", closed.set)
    return modes.append


@pytest.mark.parametrize(("mode", "phase"), [("profile", "hanging"), ("inspect", "checking the machine")])
def test_a_cancelled_step_costs_nothing(stall, mode, phase):
    with in_process(budget=1) as call:
        call("open_session", problem="swiglu")
        stall(mode)
        assert call("submit_step", code=kernel(1.0), wait=0, **IDEA).startswith("Still running")
        call.wait_for(phase)
        assert "busy" in call.refused("submit_step", code=kernel(2.0), **IDEA)
        assert call("cancel").startswith("Cancelled")
        session = only_session()
        assert (session.budget_used, session.waiting_for, session.stop) == (0, "reply", None)
        assert call("cancel") == "Nothing is running."
        assert "step 1: " in call("submit_step", code=kernel(2.0), **IDEA)
    assert only_session().best.time_ms == 2.0


def test_a_step_outlives_the_client_that_left(stall):
    with in_process() as call:
        call("open_session", problem="swiglu")
        stall("profile")
        call("submit_step", code=kernel(2.0), wait=0, **IDEA)
        call.wait_for("hanging")
    assert only_session().stop_reason == "interrupted"
    with in_process() as call:
        assert "the new best" in call("open_session", session=only_session().name)
    assert sum(isinstance(event, ev.Proposed) for event in only_session().events) == 2


def test_bad_input_is_named_and_costs_nothing(judge):
    with in_process() as call:
        assert "open_session" in call.refused("check_kernel", code=kernel(1.0))
        assert "either problem" in call.refused("open_session")
        call("open_session", problem="swiglu")
        before = only_session().events
        for given, cause in [
            ({}, "either code"),
            ({"code": " \n"}, "empty"),
            ({"code": "#" * 1_000_001}, "larger than the limit"),
            ({"file": "missing.py"}, "there is no file"),
            ({"file": "notes.md"}, "not a .py or .cu file"),
            ({"code": "x", "parent": 1}, "no kernel to build on"),
            ({"code": "x", "predicted_ms": 0}, "predicted_ms"),
            ({"code": "x", "limit": " "}, "limit"),
            ({"code": "x", "wait": 600}, "wait"),
        ]:
            assert cause in call.refused("submit_step", **IDEA | given)
        assert only_session().events == before


def test_code_may_be_fenced_or_in_the_courses_cuda_form(judge):
    cuda = "#include <torch/extension.h>\ntorch::Tensor custom_kernel(torch::Tensor x) {\n    return x;\n}\n"
    with in_process() as call:
        call("open_session", problem="swiglu")
        judge.faults = [failed_verdict("wrong", "off by one")] * 2
        call("submit_step", code=f"```python\n{kernel(1.0)}```", **IDEA)
        call("submit_step", code=cuda, **IDEA)
    sources = [(step.source.suffix, step.code) for step in only_session().steps[1:3]]
    assert sources == [(".py", kernel(1.0)), (".cu", cuda)]


@pytest.mark.parametrize("budget", [1, 2])
def test_the_brief_asks_for_tool_calls_and_not_for_a_reply(judge, budget):
    with in_process(budget=budget) as call:
        call("open_session", problem="swiglu")
        task, problem = call("read_brief"), call("read_brief", part="problem")
    assert f"Steps left, this one included: {budget}." in task and "predicted_ms" in problem
    assert "Answer with" not in task and "REFLECTION" not in task


def test_the_step_before_is_not_given_for_one_that_is_being_judged(stall):
    with in_process() as call:
        call("open_session", problem="swiglu")
        stall("profile")
        call("submit_step", code=kernel(1.0), wait=0, **IDEA)
        assert "busy" in call.refused("read_step") and "busy" in call.refused("read_step", step=1)
        assert "step 0" in call("read_step", step=0)


def test_the_skill_covers_the_tools(judge, agent):
    skill = agent("mcp", "--skill").out
    with in_process() as call:
        tools = call.tools()
    assert skill.startswith("---\nname: warplog\n")
    assert {tool.name for tool in tools if f"`{tool.name}" not in skill} == {"cancel"}
    assert all(tool.description for tool in tools)


def test_other_commands_do_not_import_the_sdk():
    code = "import sys, agent.cli; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
