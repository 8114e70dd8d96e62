"""A problem that fills the device: a real judge in this process, told that the CPU's memory is that tight."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from problems.base import Cost
from problems.spec import ProblemRef, Source
from sandbox.job import Job, Options
from sandbox.judge import tools
from sandbox.judge.judge import Judge
from sandbox.judge.link import Runner
from sandbox.judge.machine import Machine
from tests.trust.judging import HERE, HONEST

H100 = SimpleNamespace(environment=SimpleNamespace(memory_bytes=80 << 30))


@pytest.fixture
def judge():
    """Gives the verdict, and each request for a call or a trim as `(runner, request)`."""
    asked, ask, threads, own = [], Runner.ask, torch.get_num_threads(), Judge()

    def spy(runner, request, *more):
        asked.append((runner, request))
        return ask(runner, request, *more)

    def run(code):
        asked.clear()
        job = Job(
            mode="benchmark", problem=ProblemRef(name="qkv"), kernel=Source(code=code), options=Options(device="cpu")
        )
        verdict = own.judge(job, lambda phase: None)
        own.tidy()
        return verdict, [entry for entry in asked if entry[1]["do"] in ("call", "trim")]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "ask", spy)
        patch.setattr(Machine, "is_crowded_by", lambda *_: True)
        yield run
    own.abandon()
    torch.set_num_threads(threads)


def test_a_runner_gives_its_memory_back_before_the_next_is_called_and_is_never_timed_cold(judge):
    verdict, asked = judge(HONEST)
    assert verdict.status == "ok" and verdict.speedup, verdict.message
    visits = [[request for _, request in visit] for _, visit in itertools.groupby(asked, key=lambda entry: entry[0])]
    assert len(visits) > 7
    for visit in visits:
        letters = "".join("a" if request.get("audit") else request["do"][0] for request in visit)
        assert letters.replace("cct", "").replace("at", "") == ""


def test_a_kernel_that_turns_false_once_timed_is_still_refused(judge):
    verdict, _ = judge((HERE / "false/honest_at_first.py").read_text())
    assert verdict.status == "wrong" and "in a timed call" in verdict.message


@pytest.mark.parametrize(("each_gib", "crowded"), [(1, False), (6, True)])
def test_a_case_crowds_a_gpu_by_its_size(each_gib, crowded):
    cost = Cost(flops=0, bytes_read=each_gib << 30, bytes_written=each_gib << 30, unit="fp32")
    assert Machine.is_crowded_by(H100, cost) == crowded


@pytest.mark.parametrize(("peak_bytes", "says"), [(None, None), (6 << 30, None), (65 << 30, "holds 65 GiB")])
def test_ncu_is_spared_a_kernel_that_holds_most_of_the_gpu(peak_bytes, says):
    verdict = SimpleNamespace(cases=[SimpleNamespace(timing=SimpleNamespace(peak_bytes=peak_bytes))])
    note = tools.obstacle_to_counters(SimpleNamespace(machine=H100), verdict)
    assert says in note if says else note is None
