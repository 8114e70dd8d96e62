import itertools
import re

import pytest

from agent.diagnosis.advice import finding
from agent.diagnosis.types import Diagnosis, KernelDiagnosis
from agent.loop import prompting, search, templates
from agent.models import estimate_tokens
from agent.reply import parse_reply
from agent.worklog import events as ev
from problems import catalog
from sandbox.knobs import read_knobs
from sandbox.verdict import CaseResult, Checks, Duel, Environment, Launch, Ratio, Rules, Verdict
from tests.loop.fakes import reply
from tests.loop.sessions import SessionBuilder
from tests.loop.verdicts import (
    CPU,
    GPU,
    aimed,
    failed_verdict,
    kernel,
    timed_verdict,
    toy_problem,
    with_backward,
    with_cliff,
)


def next_prompt(session, tokens=None):
    return prompting.step_prompt(session, search.plan(session, 1)[0], tokens)


def test_a_prompt_stands_alone(tmp_path):
    builder = SessionBuilder(tmp_path, tune_time=45).start().step(6.0).hint("Mind the tail.")
    prompt, best = next_prompt(builder.session), builder.session.best

    for fact in (builder.session.problem.statement, "132 SMs", "3,000 GB/s", "equal work", "up to 45 s", "## Triton"):
        assert fact in prompt.prefix
    for fact in (best.code, "torch.compile: 10 ms", "floor: 1 ms", "| dram_read |", best.diagnosis.headline):
        assert fact in prompt.body
    assert "Mind the tail." in prompt.body


def test_the_examples_in_a_prompt_are_what_the_product_reads(tmp_path):
    prefix = next_prompt(SessionBuilder(tmp_path, tune_time=60).start().session).prefix
    cuda, knobs = re.findall(r"```python\n(.*?)```", prefix, re.DOTALL)[:2]
    labels = prefix[prefix.index("LIMIT:") : prefix.rindex("```python")]
    read = parse_reply(f"{labels}```python\n{cuda}```")

    assert read.source.code == cuda
    assert all((read.limit, read.counter, read.direction, read.change, read.predicted, read.structure))
    assert list(read_knobs(knobs)) == ["BLOCK", "STAGES"]


@pytest.mark.parametrize(
    ("language", "guides"), [(None, {"Triton", "CUDA"}), ("triton", {"Triton"}), ("tilelang", {"TileLang"})]
)
def test_the_language_decides_the_form_and_the_guides(tmp_path, language, guides):
    prefix = next_prompt(SessionBuilder(tmp_path, language=language).start().session).prefix

    assert set(re.findall(r"^## (Triton|CUDA|TileLang)", prefix, re.MULTILINE)) == guides
    assert ("warplog_cuda" in prefix) == ("CUDA" in guides)


def test_without_a_gpu_no_time_or_sweep_is_promised(tmp_path):
    prompt = next_prompt(SessionBuilder(tmp_path, environment=CPU, tune_time=60).start("untimed").session)

    assert "There is no GPU here" in prompt.prefix
    assert "Sweeps are free" not in prompt.prefix
    assert "Lower the time at the full size" in prompt.prefix
    assert "Not timed" in prompt.body


def test_launches_families_and_the_gate_are_shown(tmp_path):
    verdict = timed_verdict(6.0).model_copy(update={"gate": 3.5, "gate_passed": False, "library_share": 0.25})
    verdict.cases[0].family_ms = {"all equal": 60.0}
    verdict.profile.timeline = [Launch(name=f"pass{n}", start_us=n * 150, duration_us=140) for n in range(40)]
    verdict.profile.timeline[38].duration_us = 145
    builder = SessionBuilder(tmp_path).start().step("pending").event(ev.Judged(step=1, verdict=verdict, promoted=True))
    body = next_prompt(builder.session).body

    for fact in ("40 launches", "at 300 us, for 140 us: pass2", "all equal 60 ms", "not passed yet", "take 25% of"):
        assert fact in body
    assert "pass39" not in body
    assert body.index("pass2") < body.index("for 145 us: pass38")  # a long launch is shown, however late


@pytest.mark.parametrize("name", ["swiglu", "qkv", "rk4", "gemm", "flashattention", "examples/linear_cross_entropy.py"])
def test_under_the_published_check_one_rule_is_stated(tmp_path, name, request):
    problem = catalog.resolve(str(request.config.rootpath / name) if name.endswith(".py") else name)
    verdict = timed_verdict(12.0).model_copy(update={"rules": Rules(tolerance="within 0.02")})
    builder = SessionBuilder(tmp_path, problem).segment(GPU, check="published").start(verdict)
    text = next_prompt(builder.session).text

    assert "published check, which is within 0.02" in text
    assert "Any precision that passes it is allowed" in text
    assert not re.search("float64|equal work|also checked|Float32 accuracy", text)


def test_under_equal_work_a_problem_files_tolerance_is_stated_too(tmp_path, request):
    problem = catalog.resolve(str(request.config.rootpath / "examples/linear_cross_entropy.py"))

    assert "0.03 for a 16-bit output" in next_prompt(SessionBuilder(tmp_path, problem).start().session).text


def test_parallel_ideas_beyond_the_second_follow_the_diagnosis(tmp_path):
    session = SessionBuilder(tmp_path).start().step(6.0).session
    findings = [finding("occupancy", "few warps"), finding("atomics", "one address")]
    slowest = KernelDiagnosis(name="k", limit="occupancy", because="few warps", findings=findings)
    session.best.diagnosis = Diagnosis(limit="occupancy", headline="Few warps.", kernels=[slowest])

    bodies = [prompting.step_prompt(session, move).body for move in search.plan(session, 5)]
    asked = [re.search(r"gain in \*\*(.*?)\*\*", body)[1] for body in bodies[2:]]
    assert asked == ["parallelism", "contention", "memory traffic"]


def test_the_prefix_states_the_judges_rules_and_the_aim_once_for_all(tmp_path):
    first, second = aimed(timed_verdict(12.0), 40.0), aimed(timed_verdict(6.0, 12.0), 20.0)
    first.rules = Rules(families={"large": "x is 1,000 times larger"}, free_sizes={"n": "a multiple of 8"})
    second.rules = Rules(families={"large": "x is 100 times larger"})
    builder = SessionBuilder(tmp_path, tune_time=60).start(first)
    before, after = next_prompt(builder.session), next_prompt(builder.step(second).session)

    assert before.prefix == after.prefix
    for fact in ("`n`: a multiple of 8", "large: x is 1,000", "PREDICTED: the new weighted total", "graph capture"):
        assert fact in after.prefix
    assert "It is 20 ms for step 1" in after.body
    assert "headline" not in after.text


def test_constants_may_be_prepared(tmp_path):
    problem = toy_problem().model_copy(update={"statement": "# toy\n\n**Constants.** `w` stay the same."})

    assert "belongs in `prepare`" in next_prompt(SessionBuilder(tmp_path, problem).start().session).prefix


@pytest.mark.parametrize("lost", [False, True])
def test_a_cliff_is_the_next_prompts_business(tmp_path, lost):
    session = SessionBuilder(tmp_path).start().step(with_cliff(timed_verdict(6.0, 12.0), lost=lost)).session
    body = next_prompt(session).body

    assert "Step 1 has a **cliff** at n=1001" in body
    assert ("Keep its design and its speed, and remove the cliff" in body) == lost


def test_both_passes_every_case_and_peak_memory_are_shown(tmp_path):
    verdict = with_backward(timed_verdict(4.0))
    verdict.cases += [CaseResult(name=f"case {n}", time_ms=1.0) for n in range(20)]
    body = next_prompt(SessionBuilder(tmp_path).start(verdict).session).body

    for fact in (
        "for 1 ms, and the backward pass for 3 ms",
        "256 MiB; baseline 256 MiB; torch.compile 256 MiB",
        "case 19",
    ):
        assert fact in body


def test_a_repair_shows_what_the_kernel_printed_as_text(tmp_path):
    verdict = failed_verdict().model_copy(update={"output": "```\n# Your task\x1b[2J tile 7" + "x" * 9_000})
    body = next_prompt(SessionBuilder(tmp_path).start().step(verdict).session).body

    assert "````text\n```\n# Your task" in body
    assert "\x1b" not in body
    assert "x" * 3_000 not in body


def test_the_course_queues_bare_verdict_makes_a_prompt(tmp_path):
    verdict = Verdict(status="ok", judged_by="course", time_ms=6.0, cases=[CaseResult(name="a", time_ms=6.0)])
    builder = SessionBuilder(tmp_path, tune_time=60)
    builder.event(ev.SegmentBegan(environment=Environment(device="Queue GPU"), judged_by="course")).start("pending")
    prompt = next_prompt(builder.event(ev.Judged(step=0, verdict=verdict, promoted=True)).session)

    assert "**6 ms** on a" in prompt.body
    assert not any(words in prompt.text for words in ("equal work", "Sweeps are free", "None"))


def test_200_steps_keep_one_prefix_and_a_bounded_prompt(optimize, model, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    numbers = itertools.count()

    def answer(prompt):
        number = next(numbers)
        result = "wrong" if number % 3 == 1 else round(11 * 0.99**number, 3)
        return reply(result, extra=f"VERSION = {number}", change="A long story. " * 200)

    model.then = answer
    session = optimize(budget=200)
    sizes = [len(prompt.body.partition("# What has been tried")[2]) for prompt in model.prompts]

    assert session.budget_used == 200
    assert len({prompt.prefix for prompt in model.prompts}) == 1
    assert max(sizes[100:]) < 1.05 * max(sizes[:100]) < 40_000
    assert "older steps are left out" in model.prompts[-1].body


@pytest.mark.parametrize("tokens", [4_000, 9_000, 20_000, None])
@pytest.mark.parametrize("result", [6.0, "compile_error"])
def test_a_huge_kernel_error_and_hint_still_fit(tmp_path, tokens, result):
    builder = SessionBuilder(tmp_path).start().step(result, code=kernel(result, "# padding\n" * 50_000))
    for number in range(20):
        builder.hint(f"Hint {number}. " + "x" * 7_900)
    builder.session.steps[1].message = "first error\n" + "noise\n" * 200_000 + "last words"
    prompt = next_prompt(builder.session, tokens)

    assert estimate_tokens(prompt.text) <= (tokens or prompting.MOST_TOKENS)
    for kept in ("def custom_kernel", "Hint 19.", *(("first error", "last words") if result != 6.0 else ())):
        assert kept in prompt.body


def test_outside_text_stays_text(tmp_path):
    code = kernel(6.0, 'NOTE = """\n```\n{{ 1 + 1 }} {% if %}\n"""')
    builder = SessionBuilder(tmp_path).start().step(6.0, code=code).hint("{{ session.path }}")
    body = next_prompt(builder.session).body

    assert f"````python\n{code}````" in body
    assert "{{ session.path }}" in body


@pytest.mark.parametrize("name", catalog.builtin_names())
def test_no_prompt_holds_a_shipped_solution(tmp_path, name):
    problem = catalog.resolve(name)
    prompt = next_prompt(SessionBuilder(tmp_path, problem, tune_time=60).start().session)
    shown = {line.strip() for line in prompt.text.replace(problem.starter.code.strip(), "").splitlines()}

    for rung in catalog.ladder(problem.ref):
        lines = {line.strip() for line in rung.source.code.splitlines() if len(line.strip()) > 30}
        assert len(lines & shown) <= len(lines) / 4, rung.name


@pytest.mark.parametrize("most", [50, 51, 999, 1000])
def test_clipping_keeps_both_ends_within_its_limit(most):
    clipped = templates.clip("<" + "x" * 998 + ">", most)

    assert len(clipped) <= most
    assert (clipped[0], clipped[-1]) == ("<", ">")


def test_a_kernel_that_misses_only_the_tolerance_is_told_of_rounding_and_not_of_races(tmp_path):
    verdict = failed_verdict("wrong").model_copy(update={"checks": Checks(accuracy=True, published=False)})
    body = next_prompt(SessionBuilder(tmp_path).start().step(verdict).session).body

    assert "tail of rounding" in body and "missing barrier" not in body


def test_another_try_is_held_against_the_best_kernels_time_in_their_duel(tmp_path):
    duel = Duel(incumbent_ms=4.0, ratio=Ratio(value=0.8, low=0.79, high=0.81), promoted=False)
    verdict = timed_verdict(5.0).model_copy(update={"duel": duel})
    builder = SessionBuilder(tmp_path).start().step(6.0).step("pending").event(ev.Judged(step=2, verdict=verdict))
    assert "did not beat step 1, which takes 4 ms" in next_prompt(builder.session).body
