"""Steps, promotion, tuning, search and stopping, with a scripted model."""

import itertools

import pytest

from agent.errors import UserError
from agent.loop import resuming
from agent.loop.answers import Answers
from agent.loop.watcher import Watcher
from agent.models import AuthError, Completion, ContextError, estimate_tokens
from problems import catalog
from sandbox.executors.base import ExecutorError
from tests.loop.fakes import reply
from tests.loop.verdicts import GPU, failed_verdict, kernel


def resume(session, answers=None, **flags):
    return resuming.resume(session.path, flags, answers or Answers())


def moves(session):
    return [(step.purpose, step.parent) for step in session.steps[1:]]


def versions(result, **fields):
    numbers = itertools.count()
    return lambda prompt: reply(result, extra=f"VERSION = {next(numbers)}", **fields)


def test_the_best_is_kept_and_every_step_is_on_disk(optimize, model):
    session = optimize(reply(6.0), reply(7.0), reply(3.0))

    assert [step.promoted for step in session.steps] == [True, True, False, True]
    assert moves(session) == [("optimise", 0), ("optimise", 1), ("optimise", 1)]
    assert (session.stop.reason, session.stop.numbers) == ("budget", {"used": 3, "budget": 3})
    assert session.spend.cost_usd == pytest.approx(0.3)
    assert [event.at for event in session.events] == sorted(event.at for event in session.events)
    step = session.steps[2]
    assert (step.prompt, step.reply) == (model.prompts[1].text, reply(7.0))
    assert (step.folder / "kernel.py").read_text() == kernel(7.0)


def test_a_prediction_is_scored_and_reaches_the_next_prompt(optimize, model):
    session = optimize(reply(6.0, predicted=6), reply(5.0, predicted=2), reply(9.9, predicted=3), reply(4.0))

    assert [step.outcome.result for step in session.steps[1:]] == ["confirmed", "partly", "refuted", "untested"]
    assert "confirmed. Predicted 6 ms, measured 6 ms, from 12 ms. load_bytes_per_sector went" in model.prompts[1].body


def test_an_idea_is_scored_against_its_parent_though_a_sibling_won(optimize):
    session = optimize(model="manual", budget=2, parallel=2)
    replies = [("a", reply(3.0, predicted=3)), ("b", reply(6.0, predicted=6))]
    second = resume(session, Answers(replies)).steps[2]

    assert (second.promoted, second.against, second.outcome.result) == (False, 0, "confirmed")


def test_a_failure_is_repaired_three_times_and_then_dropped(optimize, model):
    model.then = versions("compile_error")
    session = optimize(budget=5)

    assert moves(session) == [("optimise", 0), ("repair", 1), ("repair", 2), ("repair", 3), ("optimise", 0)]
    assert "Repair step 1" in model.prompts[1].body
    assert "the last 3 rows" in model.prompts[1].body


def test_a_slower_idea_gets_more_tries_while_it_gains(optimize):
    session = optimize(reply(6.0), reply(8.0, predicted=3), reply(7.0), reply(7.1), reply(5.0))

    assert moves(session)[2:] == [("retry", 2), ("retry", 3), ("optimise", 1)]


def test_an_edit_applies_to_the_kernel_that_was_shown(optimize):
    edit = "```\n<<<<<<< SEARCH\nRESULT = 'wrong'\n=======\nRESULT = 4.0\n>>>>>>> REPLACE\n```"
    session = optimize(reply("wrong", extra="IDEA = 1"), edit)

    assert session.best.code == kernel(4.0, "IDEA = 1")
    assert session.best.hypothesis.change is None


def test_replies_that_run_nothing_cost_a_step_and_are_explained(optimize, judge, model):
    refusal = Completion(text="", stop="refused", detail="policy")
    cut = Completion(text=reply(5.0)[:-10], stop="truncated", detail="max_tokens")
    session = optimize(reply(6.0), refusal, cut, reply(6.0), reply(5.0))

    assert [step.status for step in session.steps[2:5]] == ["no_kernel", "no_kernel", "duplicate"]
    assert len(judge.jobs) == 3
    for prompt, cause in zip(model.prompts[2:], ("refused", "cut off", "the same kernel as step 1"), strict=True):
        assert cause in prompt.body.partition("The last reply ran nothing")[2]


def test_a_sweep_is_free_and_its_values_are_kept(optimize, judge, model):
    session = optimize(reply(9.0, extra='TUNE = {"RESULT": [9.0, 4.0, 5.0]}'), reply(8.0), tune_time=30)

    assert [job.tune_seconds for job in judge.jobs] == [None, 30, None]
    assert (session.best.time_ms, session.budget_used) == (4.0, 2)
    assert (session.best.folder / "kernel.py").read_text().startswith("RESULT = 4.0")
    assert "Its sweep chose RESULT=4.0" in model.prompts[1].body


def test_a_bad_tune_table_is_explained_and_the_kernel_still_runs(optimize, model):
    session = optimize(reply(9.0, extra='TUNE = {"BLOCK": [1, 2]}'), reply(8.0))

    assert session.steps[1].status == "ok"
    assert "Not tuned: TUNE names 'BLOCK'" in model.prompts[1].body


def test_a_gain_on_another_case_is_kept_after_a_fresh_judgement(optimize, judge):
    cases = [(6.0, 9.0), (6.0, 8.8), (6.5, 2.0), (6.0, 4.0)]
    session = optimize(*(reply(ms, extra=f"OTHER = {other}") for ms, other in cases))

    assert [step.promoted for step in session.steps[1:]] == [True, False, False, True]
    assert [job.incumbent is None for job in judge.jobs[4:]] == [False, True]


def test_a_plateau_asks_for_a_new_structure_and_at_last_ends_the_session(optimize, model):
    same = versions(12.0)
    model.then = lambda prompt: "REFLECTION: Nothing helped." if "The work has ended" in prompt else same(prompt)
    session = optimize(budget=40)

    assert [purpose for purpose, _ in moves(session)[:4]] == ["optimise"] * 3 + ["restructure"]
    assert "different structure" in model.prompts[3].body
    assert (session.stop.reason, session.stop.numbers["structures"]) == ("plateau", 2)
    assert session.reflection == "Nothing helped."
    assert session.budget_used == len(model.prompts) < 15


def test_the_floor_ends_a_session_until_the_user_urges_it_on(optimize, model):
    session = optimize(reply(1.02), "It is at the floor.", budget=9)

    assert (session.stop.reason, session.stop.numbers["floor_ms"]) == ("floor", 1.0)
    assert session.reflection == "It is at the floor."
    assert len(resume(session).steps) == len(model.prompts) == 2
    assert resume(session, Answers(hints=["Go on."]), budget=3).budget_used == 3


def test_the_floor_of_one_case_is_not_the_end(optimize):
    assert optimize(reply(1.02, extra="OTHER = 5.0"), reply(3.0)).stop_reason == "budget"


def test_the_last_step_asks_for_a_reflection(optimize, model):
    session = optimize(reply(6.0), "REFLECTION: Wide loads won.\n" + reply(5.0))

    assert ["REFLECTION" in prompt.body for prompt in model.prompts] == [False, True]
    assert session.reflection == "Wide loads won."


@pytest.mark.parametrize("parallel", [1, 4])
def test_the_cost_cap_is_not_passed(optimize, model, parallel):
    model.then = versions(6.0)
    session = optimize(budget=9, max_cost=0.35, parallel=parallel)

    assert (session.stop_reason, len(model.prompts)) == ("cost", 3)


def test_a_cost_cap_without_a_price_is_refused_before_any_work(optimize, model, tmp_path):
    model.priced = False
    with pytest.raises(UserError, match="price is unknown"):
        optimize(budget=3, max_cost=1)
    assert not (tmp_path / "logs").exists()


def test_the_time_limit(optimize, model):
    assert optimize(budget=3, max_time=0).stop_reason == "time"
    assert not model.prompts


@pytest.mark.parametrize("capacity", [1, 3])
def test_parallel_ideas_differ_and_the_fastest_wins(optimize, judge, model, capacity):
    judge.capacity = capacity
    session = optimize(reply(5.0), reply(3.0), reply(4.0), reply(9.0), parallel=3)

    assert len({prompt.body for prompt in model.prompts[:3]}) == 3
    assert [step.parent for step in session.steps[1:4]] == [0, 0, 0]
    assert (session.best.time_ms, session.budget_used) == (3.0, 4)


def test_a_bold_idea_that_failed_outlives_a_modest_gain(optimize):
    session = optimize(model="manual", budget=9, parallel=2)
    session = resume(session, Answers([("a", reply("wrong", predicted=2)), ("b", reply(8.0))]))

    assert moves(session)[2:] == [("repair", 1), ("optimise", 2)]
    assert "taking the idea of step 1 further" in session.steps[4].prompt


def test_a_bad_key_stops_at_once_and_spends_nothing(optimize):
    session = optimize(reply(6.0), AuthError("The key was refused."), budget=2)
    assert (session.stop_reason, session.stop.message, session.budget_used) == ("error", "The key was refused.", 1)

    session = resume(session)
    assert [step.status for step in session.steps] == ["ok"] * 3


def test_a_prompt_that_is_too_long_is_cut_and_sent_again(optimize, model):
    session = optimize(ContextError("too long"), reply(6.0), budget=1)

    first, second = (estimate_tokens(prompt.text) for prompt in model.prompts)
    assert second <= 0.6 * first
    assert session.best.prompt == model.prompts[1].text


def test_a_model_that_takes_no_prompt_ends_the_session(optimize, model):
    model.then = lambda prompt: ContextError("too long")
    session = optimize(budget=1)

    assert (session.stop_reason, session.budget_used) == ("error", 0)
    assert "WARPLOG_CONTEXT_TOKENS" in session.stop.message


@pytest.mark.parametrize("fault", [ExecutorError("the link dropped"), failed_verdict("harness_error", "no memory")])
def test_a_fault_of_the_harness_is_never_the_kernels(optimize, judge, model, fault):
    session = optimize(budget=0)
    judge.faults = [fault, fault]
    session = resume(session, budget=1)
    assert (session.stop_reason, session.steps[1].status) == ("error", "pending")

    assert resume(session).steps[1].status == "ok"
    assert len(model.prompts) == 1


@pytest.mark.parametrize("fault", [ExecutorError("no memory"), failed_verdict("harness_error", "no memory")])
def test_a_fault_that_a_second_try_mends_is_named(optimize, judge, fault):
    session, watcher, phases = optimize(budget=0), Watcher(), []
    watcher.phase = lambda session, step, phase: phases.append(phase)
    judge.faults = [fault]
    assert resuming.resume(session.path, {"budget": 1}, Answers(), watcher).steps[1].status == "ok"
    assert "trying again after a fault in the harness: no memory" in phases


def test_nothing_is_paid_for_when_the_start_fails(optimize, judge, model, tmp_path):
    (tmp_path / "mine.py").write_text(kernel("wrong"))
    assert optimize(budget=3, start="mine.py").stop_reason == "start_failed"
    judge.faults = [failed_verdict("crashed")]
    broken = optimize(budget=1)
    assert (broken.stop_reason, model.prompts) == ("error", [])

    assert [step.status for step in resume(broken).steps] == ["crashed", "ok", "ok"]


def test_a_missing_compiler_is_refused(optimize):
    with pytest.raises(UserError, match="needs tilelang"):
        optimize(budget=1, language="tilelang")


def test_a_session_can_branch_from_a_recorded_step(optimize):
    first = optimize(reply(6.0), reply(3.0))
    start = optimize(budget=0, start=f"{first.path}:1").steps[0]

    assert (start.code, start.author, start.origin.step) == (kernel(6.0), "model", 1)


def test_another_gpu_starts_a_segment_from_the_best_kernel(optimize, judge, model):
    session = optimize(reply(6.0))
    judge.environment = GPU.model_copy(update={"device": "Other GPU"})
    session = resume(session, budget=2)

    assert [(step.segment, step.purpose) for step in session.steps[2:]] == [(1, "start"), (1, "optimise")]
    assert session.steps[2].code == kernel(6.0)
    assert "Other GPU" in model.prompts[1].prefix


def test_replies_that_are_judged_on_another_gpu_are_scored_against_their_parent_and_carried_on(optimize, judge):
    session = optimize(model="manual", budget=5, parallel=2)
    judge.environment = GPU.model_copy(update={"device": "Second GPU"})
    session = resume(session, Answers(replies=[("a.md", reply(3.0, predicted=3)), ("b.md", reply(6.0, predicted=6))]))

    assert [step.purpose for step in session.steps[1:4]] == ["optimise", "optimise", "start"]
    assert [step.outcome.before_ms for step in session.steps[1:3]] == [session.steps[3].time_ms] * 2

    judge.environment = GPU.model_copy(update={"device": "Third GPU"})
    session = resume(session, Answers(replies=[("c.md", reply(4.0)), ("d.md", reply(5.0))]))
    assert session.best.code == kernel(3.0)


def test_a_model_sees_no_shipped_kernel_unless_the_user_starts_from_one(optimize, model):
    problem = catalog.resolve("swiglu")
    shipped = [rung.source.code.strip() for rung in catalog.ladder(problem.ref)]
    played = optimize(problem=problem, model="playbook", budget=20, tune_time=0)
    assert [step.code.strip() for step in played.steps[1:]] == shipped
    assert (played.stop_reason, model.prompts) == ("playbook", [])

    session = resume(played, model=model.name, budget=len(shipped) + 1)
    assert not any(code in model.prompts[0].text for code in shipped)
    assert not any(rung.change in model.prompts[0].text for rung in catalog.ladder(problem.ref))
    assert not session.steps[-1].rests_on_ladder

    assert optimize(reply(6.0), problem=problem, start="best", tune_time=0).steps[1].rests_on_ladder
    assert shipped[-1] in model.prompts[1].text


def test_small_gains_add_up_and_are_no_plateau(optimize):
    session = optimize(*(reply(round(6.0 / 1.015**step, 4)) for step in range(6)))

    assert all(step.promoted for step in session.steps) and {step.purpose for step in session.steps[1:]} == {"optimise"}


def test_an_idea_that_is_closing_in_gets_more_tries(optimize):
    session = optimize(reply(6.0), *(reply(ms, 4.0) for ms in (8.9, 7.6, 6.5, 5.5)))

    assert [step.purpose for step in session.steps[2:]] == ["optimise", "retry", "retry", "retry"]


def test_an_idea_with_no_effect_is_not_taken_up_after_a_later_gain(optimize):
    session = optimize(reply(6.0), reply(6.02, 4.0), reply(5.5), reply(5.0))

    assert (session.steps[4].purpose, session.steps[4].parent) == ("optimise", 3)
