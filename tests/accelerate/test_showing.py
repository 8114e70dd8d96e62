"""The table of parts, and the report on a model."""

import io
from pathlib import Path

from rich.console import Console

from agent.accelerate import run
from agent.loop.answers import Answers
from agent.views.model_run import PartsView, print_run
from tests.loop.fakes import reply
from tests.loop.verdicts import CPU
from tests.report.reading import Page, pdf_text

HOSTED = ("--model", "anthropic:fake")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_the_table_while_the_model_is_asked(net, model):
    screen, frames = (
        Console(file=Terminal(), force_terminal=True, force_interactive=True, color_system=None, width=100),
        [],
    )

    def answer(prompt):
        view._panel.refresh()
        frames.append(" ".join(screen.file.getvalue().rpartition("─\n")[2].split()))
        return reply(2.0)

    model.then = answer
    with PartsView(screen) as view:
        run.accelerate("net.py", Path("fast.py"), {"model": model.name, "budget": 2}, Answers(), view, view.show)
    assert "block 2 60.0% 0 none - at work" in frames[0] and "No gain yet" in frames[0]
    assert "block 2 60.0% 1 step 1, 6.00x eager 50.0% open" in frames[1] and "2.00x eager; budget 1 of 2" in frames[1]


def test_the_notes_of_extract_are_printed(net):
    screen = Console(file=io.StringIO(), width=200)
    with PartsView(screen) as view:
        paused = run.accelerate("net.py", Path("fast.py"), {"model": "manual"}, Answers(), view, view.show)
    print_run(screen, paused, "agent accelerate net.py")
    assert "block gets no kernel at (n=7)" in screen.file.getvalue()


def test_the_report_tells_the_time_the_sessions_what_was_dropped_and_the_error(accelerate, agent, net):
    net.drops["head"] = "it is no gain in the model"
    folder = accelerate(*HOSTED, "--budget", 2, script=[reply(2.0), reply(3.0, change="Split the vocabulary.")]).json[
        "folder"
    ]
    assert (
        agent("report", folder, "-o", "report.html").status == agent("report", folder, "-o", "report.pdf").status == 0
    )
    page = Page(Path("report.html").read_text())
    for told in (page.text, pdf_text(Path("report.pdf").read_bytes())):
        for words in (
            "1.60×",
            "60 ms",
            "10 ms",
            "Split the vocabulary.",
            "no gain in the model",
            "<b>values",
            "2.0e-07",
            "$rough$ (less than",
            "3 GiB",
        ):
            assert words in told
    assert "reported alone" in agent("report", folder, "--steps", "all").err


def test_the_report_on_a_paused_run_with_no_gpu_claims_no_result(accelerate, agent, judge):
    judge.environment = CPU
    agent("report", accelerate("--model", "manual").json["folder"], "-o", "report.html")
    told = Page(Path("report.html").read_text()).text
    assert "Not assembled." in told and "No GPU." in told and "against eager" not in told
