"""The commands that judge one kernel, `bench` and `doctor`, with a stand-in for the judge."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import warplog
from agent.cli import main
from docs.generate import pages
from problems import catalog
from sandbox.executors import connect
from sandbox.executors.base import ExecutorError
from sandbox.verdict import Verdict
from tests.loop.verdicts import CPU, GPU, timed_verdict

ROOT = Path(__file__).parents[2]


class StandIn:
    capacity = 1

    def __init__(self):
        self.environment, self.verdict, self.jobs = GPU, timed_verdict(2.0), []

    def run(self, job, on_phase=None):
        self.jobs.append(job)
        if isinstance(self.verdict, Exception):
            raise self.verdict
        if job.mode == "inspect":
            return Verdict(status="ok", environment=self.environment)
        return self.verdict.model_copy(update={"problem": job.problem.name}, deep=True)

    def close(self):
        pass


@pytest.fixture
def judge(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(connect, "open_executor", lambda _: stand_in)
    return stand_in


@pytest.fixture
def agent(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_bytes(b"\xef\xbb\xbfdef custom_kernel(data):\r\n    pass\r\n")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["agent", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("status", "code"), [("ok", 0), ("wrong", 1), ("violation", 1), ("unsupported", 2), ("harness_error", 2)]
)
def test_exit_status_and_json(agent, judge, status, code):
    judge.verdict = Verdict(status=status)
    found, out, _ = agent("test", "SwiGLU", "k.py", "--json")
    assert (found, json.loads(out)["status"]) == (code, status)
    assert {"message", "device", "time_ms", "speedup", "checks", "timing_verified"} <= json.loads(out).keys()
    assert judge.jobs[0].kernel.code.startswith("def custom_kernel")


def test_a_problem_that_counts_no_arithmetic_shows_its_bandwidth_alone(agent, judge):
    judge.verdict.cases[0].tflops = None
    code, out, _ = agent("benchmark", "histogram", "k.py")
    assert code == 0 and "reached, at 1,500 GB/s" in " ".join(out.split())


def test_a_kernels_words_stay_text(agent, judge):
    judge.verdict = Verdict(status="crashed", message="[/red] \x1b[2J")
    _, out, _ = agent("benchmark", "swiglu", "k.py")
    assert "[/red] \\x1b[2J" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("test", "swiglue", "k.py"), "Did you mean swiglu?"),
        (("test", "swiglu", "missing.py"), "missing.py"),
        (("tune", "swiglu", "k.py", "-o", "t.py"), "declares no knobs"),
        (("profile", "swiglu", "k.py", "-o", "no/such.ncu-rep"), "its folder does not exist"),
    ],
)
def test_a_mistake_is_named_before_any_work(agent, judge, arguments, words):
    code, _, err = agent(*arguments)
    assert (code, judge.jobs) == (2, [])
    assert words in err


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_bench_takes_the_last_kernel_that_the_gpu_can_run(agent, judge, arch):
    judge.environment = GPU.model_copy(update={"arch": arch})
    code, out, _ = agent("bench", "swiglu", "--json")
    rungs = [rung for rung in catalog.ladder(judge.jobs[0].problem) if arch == "sm_90" or not rung.needs]
    assert (code, json.loads(out)["problems"][0]["kernel"]) == (0, rungs[-1].name)
    assert judge.jobs[-1].kernel == rungs[-1].source


def test_bench_prints_a_row_for_every_problem(agent, judge):
    _, out, _ = agent("bench")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("| ")]
    assert [row[0] for row in rows[1:]] == catalog.builtin_names()
    assert rows[1][2:9] == ["2 ms", "1.0%", "1,500 GB/s", "6.00x", "-", "5.00x torch.compile", "50%"]
    assert "Test GPU" in out


def test_bench_needs_a_gpu(agent, judge):
    judge.environment = CPU
    code, _, err = agent("bench")
    assert code == 2
    assert "--on ssh://HOST" in err


def test_doctor_gives_remedies_and_shows_no_key(agent, judge, monkeypatch):
    judge.environment = CPU
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
    code, out, _ = agent("doctor", "--json")
    items = {item["name"]: item for item in json.loads(out)["items"]}
    assert code == 0
    assert "--on" in items["GPU"]["remedy"]
    assert "CUDA toolkit" in items["nvcc"]["remedy"]
    assert items["triton"]["ok"] and items["keys"]["ok"]
    assert "sk-not" not in out


def test_doctor_says_how_to_compile_a_torch_that_has_no_bytecode(agent, judge, monkeypatch, tmp_path):
    def remedies():
        return [
            item["remedy"] for item in json.loads(agent("doctor", "--json")[1])["items"] if item["name"] == "bytecode"
        ]

    (compiler := tmp_path / "my packages" / "torch" / "_inductor").mkdir(parents=True)
    (compiler / "compile_fx.py").touch()
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name: SimpleNamespace(origin=compiler.with_name("__init__.py"))
    )
    (remedy,) = remedies()
    subprocess.run(remedy.partition("Run: ")[2], shell=True, check=True)
    assert not remedies()


def test_doctor_reports_a_judge_that_does_not_start(agent, judge):
    judge.verdict = ExecutorError("no route")
    code, out, _ = agent("doctor")
    assert code == 2
    assert "no route" in out


def test_the_controller_imports_neither_torch_nor_triton():
    program = "import sys, agent.cli, agent.report, agent.client, warplog._child; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=ROOT)
    assert not {"torch", "triton"} & set(modules.stdout.split())


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text() == text, f"{path.name} is out of date: run python docs/generate.py"


@pytest.mark.parametrize("words", [("optimize", "swiglu", "--budget", "x"), ("optimize",), ("optimise",), ()])
def test_bad_usage_is_json_too(agent, words):
    code, out, _ = agent(*words, "--json")
    assert code == 2 and json.loads(out)["error"]


def test_the_version(agent):
    assert agent("--version")[:2] == (0, f"warplog {warplog.__version__}\n")
