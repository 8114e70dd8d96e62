import shutil
from pathlib import Path

import pytest

from agent.errors import UserError
from agent.mcp.scope import Scope
from problems import catalog
from tests.loop.verdicts import kernel
from tests.mcp.clients import IDEA, PROBLEM, ROOT, in_process, only_session


@pytest.fixture
def own():
    Path("double.py").write_text(PROBLEM)
    return catalog.resolve("double.py")


def test_only_named_problems_open(judge, own):
    with in_process() as call:
        for name in ("double", "double.py", str(Path("double.py").resolve())):
            assert "not one of this server's problems" in call.refused("open_session", problem=name)
    assert not judge.jobs
    with in_process("double.py") as call:
        Path("double.py").write_text(PROBLEM + "# edited since\n")
        call("open_session", problem="double")
    assert [job.problem for job in judge.jobs] == [own.ref]


@pytest.mark.parametrize("name", ["double", "swiglu"])
def test_a_log_cannot_bring_its_own_problem(judge, optimize, own, name):
    other = own.ref.model_copy(update={"name": name, "files": {own.ref.entry: PROBLEM + "# another\n"}})
    session = optimize(problem=own.model_copy(update={"ref": other}), model="manual", budget=3)
    with in_process("double.py") as call:
        assert session.name not in call("list_problems")
        assert "not the same as one that the user named" in call.refused("open_session", session=session.name)
    assert len(judge.jobs) == 1


def test_a_logs_settings_do_not_loosen_the_servers(judge, optimize, own):
    loose = {"isolation": "none", "check": "published", "allow_weak": True, "budget": 99, "on": "command:false"}
    session = optimize(problem=own, model="manual", **loose)
    judge.jobs.clear()
    with in_process("double.py") as call:
        assert "20 steps left" in call("open_session", session=session.name)
        call("check_kernel", code=kernel(2.0))
        call("submit_step", code=kernel(2.0), isolation="none", check="published", **IDEA)
    options = {(job.options.isolation, job.options.check, job.options.allow_weak) for job in judge.jobs}
    assert options == {(None, "equal-work", False)}
    assert only_session().settings.on == "local"


@pytest.mark.parametrize("asked_by", ["server", "session"])
def test_only_the_user_approves(judge, optimize, agent, own, asked_by):
    session = optimize(problem=own, model="manual", budget=3, approve=asked_by == "session")
    with in_process("double.py", approve=asked_by == "server") as call:
        call("open_session", session=session.name)
        assert "no free checks" in call.refused("check_kernel", code=kernel(2.0))
        assert "waits for the user's approval" in call("submit_step", code=kernel(2.0), **IDEA)
        assert "approval" in call.refused("submit_step", code=kernel(3.0), **IDEA)
        assert "approval" in call.refused("finish_session", reflection="Done.")
        assert "approval" in call("open_session", session=session.name)
        assert len(judge.jobs) == 1
        agent("resume", session.path, "--decision", "approve")
        assert "the new best" in call("read_step")


def test_the_budget_holds_until_the_user_raises_it(judge):
    with in_process(budget=1) as call:
        call("open_session", problem="swiglu")
        assert "The budget is spent" in call("submit_step", code=kernel(6.0), **IDEA)
    for settings, refused in (({}, True), ({"budget": 2}, False)):
        with in_process(**settings) as call:
            call("open_session", session=only_session().name)
            assert call.once("submit_step", code=kernel(5.0), **IDEA)[0] == refused
    assert only_session().budget_used == 2


def test_the_ladder_is_shown_only_to_a_user_who_starts_from_it(judge, optimize):
    swiglu = catalog.resolve("swiglu")
    walked, ladder = optimize(problem=swiglu, model="playbook", budget=2, tune_time=0), catalog.ladder(swiglu.ref)
    with in_process() as call:
        assert "kernels that ship with Warplog" in call.refused("open_session", session=walked.name)
        call("open_session", problem="swiglu")
        assert "one of the guides" in call.refused("read_brief", part="../../problems/swiglu/statement")
        assert "plain name" in call.refused("check_kernel", file=str(ROOT / "problems/swiglu/kernels/01_fused.py"))
        call("submit_step", code=ladder[0].source.code, **IDEA)
        assert "demonstration" in call("export", file="copied.py", step=1)
    with in_process("swiglu", start="best") as call:
        call("open_session", problem="swiglu")
        assert call("read_step", detail="code") == ladder[-1].source.code


def test_nothing_is_read_or_written_outside_the_two_folders(judge, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine.py").write_text("mine")
    with in_process() as call:
        call("open_session", problem="swiglu")
        call("export", file="kept.py")
        assert "left alone" in call.refused("export", file="kept.py")
        Path("out/link.py").symlink_to(outside / "mine.py")
        Path("out/folder").symlink_to(outside)
        for name in ("../outside/mine.py", str(outside / "mine.py"), "folder/mine.py", "link.py", "a\0.py", ""):
            call.refused("export", file=name, overwrite=True)
            call.refused("check_kernel", file=name)

        session = only_session().path
        (session / "steps/001").rename(outside / "001")
        (session / "steps/001").symlink_to(outside / "001")
        assert "symbolic link" in call.refused("submit_step", code=kernel(2.0), **IDEA)
        (session / "steps/001").unlink()
        session.rename(outside / "moved")
        session.symlink_to(outside / "moved")
        for name in (session.name, "../outside/moved", str(outside / "moved")):
            call.refused("open_session", session=name)
    assert (outside / "mine.py").read_text() == "mine"
    assert [path.name for path in (outside / "001").iterdir()] == ["prompt.md"]


@pytest.mark.parametrize("output", [Path(), ROOT, ROOT / "problems/swiglu"])
def test_exports_cannot_land_among_code_that_runs_unconfined(own, output):
    with pytest.raises(UserError, match="a folder of its own"):
        Scope(["double.py"], None, Path("logs"), output)


@pytest.mark.parametrize("name", ["h100-histogram", "h100-histogram-mcp"])
def test_the_recorded_sessions_of_a_clone_do_not_open(judge, name):
    shutil.copytree(ROOT / "logs" / name, f"logs/{name}")
    with in_process() as call:
        assert name not in call("list_problems")
        assert "ship with Warplog" in call.refused("open_session", session=name)


def test_a_sessions_memory_limit_holds_under_a_server_that_has_none(judge, optimize, own):
    session = optimize(problem=own, model="manual", budget=3, max_memory=100)
    with in_process("double.py") as call:
        call("open_session", session=session.name)
        assert "--max-memory" in call("check_kernel", code=kernel(2.0))
        assert "--max-memory" in call("submit_step", code=kernel(2.0), **IDEA)
    assert only_session().settings.options.max_memory == 100
