"""The tools. Each docstring and `Field` description is what a coding agent reads."""

import asyncio
import threading
import time
from collections.abc import Callable
from importlib import resources
from pathlib import PurePosixPath
from typing import Annotated, Literal

from mcp.server.mcpserver import Context
from pydantic import Field

import prompts
from agent.errors import UserError
from agent.loop import prompting
from agent.mcp import files, wording
from agent.mcp.sittings import Sittings, Submission
from agent.mcp.task import ToolTask
from agent.reply.fields import Direction
from agent.text import one_line
from agent.worklog import Hypothesis, Session
from problems.spec import Source

WAIT = 30.0  # seconds for which a call waits for its work. Clients give up after about 60
_POLL = 0.02

Code = Annotated[str | None, Field(description="The whole Python file, which defines custom_kernel(data).")]
File = Annotated[str | None, Field(description="Instead of code: the name of a .py or .cu file in the output folder.")]
Wait = Annotated[float, Field(ge=0, le=WAIT, description="Seconds to wait before answering 'Still running'.")]
Words = Annotated[str, Field(pattern=r"\S", max_length=4_000)]


class Tools:
    """One session is open at a time, and one task runs at a time."""

    def __init__(self, sittings: Sittings) -> None:
        self._sittings = sittings
        self._scope = sittings.scope
        self._opened: str | None = None
        self._task: ToolTask | None = None

    def list_problems(self) -> str:
        """List the problems and the earlier sessions that you can open, and name the output folder."""
        return wording.listing(self._scope)

    async def open_session(
        self,
        problem: Annotated[str | None, Field(description="A name from list_problems, for a new session.")] = None,
        session: Annotated[str | None, Field(description="Instead: an earlier session's name, to go on.")] = None,
        wait: Wait = WAIT,
    ) -> str:
        """Start a session, which measures the starting kernel as step 0, or go on with an earlier one.

        The other tools then work on this session.
        """
        if (problem is None) == (session is None):
            raise UserError("give either problem, for a new session, or session, to go on with one")

        def work(task: ToolTask) -> str:
            self._opened = None
            if problem is not None:
                opened = self._sittings.start(self._scope.problem(problem), task)
            else:
                opened = self._sittings.reopen(session or "", task)
            self._opened = opened.name
            warnings = [f"Warning: {warning}" for warning in opened.problem.warnings]
            judged = [wording.step_result(step) for step in opened.steps if step.answered][-1:]
            return "\n".join([*warnings, *judged, wording.standing(self._sittings.under_server(opened))])

        return await self._begin("opening the session", work, wait)

    def read_brief(
        self,
        part: Annotated[str, Field(description="'task', 'problem', or the name of a guide.")] = "task",
    ) -> str:
        """Read what to do next.

        'problem' is the statement, the machine, what counts as correct and the form of a kernel file: read it once,
        before you write any code. 'task' is the history, the kernel to improve or repair, its profile and the user's
        advice: read it before each step. It ends with the guides to technique that fit.
        """
        guides = sorted(PurePosixPath(file.name).stem for file in (resources.files(prompts) / "guides").iterdir())
        if part in guides:
            return prompts.read(f"guides/{part}.md")
        if part not in ("task", "problem"):
            raise UserError(f"part is task, problem or one of the guides: {', '.join(guides)}")
        self._require_idle()
        session = self._sittings.under_server(self._session())
        move = self._sittings.next_move(session, is_for_step=part == "task")
        prompt, fitting = prompting.tool_prompt(session, move)
        names = ", ".join(PurePosixPath(name).stem for name in fitting)
        return prompt.prefix if part == "problem" else f"{prompt.body}\nGuides that fit, for read_brief: {names}."

    async def check_kernel(self, context: Context, code: Code = None, file: File = None, wait: Wait = WAIT) -> str:
        """Compile a kernel and check that it is correct, without timing it. It costs no budget.

        The answer holds any error and what the kernel printed, so debug here before you submit.
        """
        name, source, client = self._name(), self._kernel(code, file), _client(context)

        def work(task: ToolTask) -> str:
            return wording.check_result(self._sittings.check(name, source, client, task))

        return await self._begin("checking a kernel", work, wait)

    async def submit_step(
        self,
        context: Context,
        limit: Annotated[Words, Field(description="What limits the kernel before, and which number says so.")],
        change: Annotated[Words, Field(description="What you change, and why that lifts the limit.")],
        predicted_ms: Annotated[
            float,
            Field(gt=0, allow_inf_nan=False, description="The time that you expect, in ms."),
        ],
        code: Code = None,
        file: File = None,
        counter: Annotated[Words | None, Field(description="The key of the counter that should move.")] = None,
        direction: Direction | None = None,
        structure: Annotated[Words | None, Field(description="The new code's launches, tiles and roles.")] = None,
        parent: Annotated[int | None, Field(description="The step that you changed, if not the brief's.")] = None,
        reflection: Annotated[Words | None, Field(description="Closing words, with the last step.")] = None,
        wait: Wait = WAIT,
    ) -> str:
        """Submit a kernel with your hypothesis. It uses one step of the budget, and goes into the work log.

        The kernel is checked, tuned, timed against the best so far and profiled, and is kept if it is faster. Your
        prediction is held against the measurement.
        """
        said = {"limit": limit, "counter": counter, "direction": direction, "change": change, "structure": structure}
        hypothesis = Hypothesis(predicted_ms=predicted_ms, **said)
        submission = Submission(self._kernel(code, file), hypothesis, parent, reflection)
        name, client = self._name(), _client(context)

        def work(task: ToolTask) -> str:
            session, index = self._sittings.submit(name, submission, client, task)
            return f"{wording.step_result(session.steps[index])}\n{wording.standing(session)}"

        return await self._begin("judging a step", work, wait)

    def read_step(
        self,
        step: Annotated[int | None, Field(description="Default: the latest.")] = None,
        detail: Literal["summary", "verdict", "profile", "code"] = "summary",
    ) -> str:
        """Read a step's result.

        'verdict' has the whole error, every check and every time. 'profile' has the counters, the sweep and the
        diagnosis. 'code' is the kernel as it was judged, with tuned values in place.
        """
        session = self._session()
        answered = {each.index: each for each in session.steps if each.answered}
        chosen = answered.get(max(answered, default=0) if step is None else step)
        if step is None or chosen is None or chosen.status == "pending":
            self._require_idle()  # the step that is meant may be on its way
        if chosen is None:
            raise UserError(f"there is no step {step}: the latest is {max(answered, default=None)}")
        if detail == "code" and chosen.code:
            return chosen.code
        if detail in ("verdict", "profile") and chosen.verdict:
            return wording.step_verdict(chosen) if detail == "verdict" else wording.step_profile(chosen)
        return f"{wording.step_result(chosen)}\n{wording.standing(self._sittings.under_server(session))}"

    async def wait(self, wait: Wait = WAIT) -> str:
        """Wait for the work that answered 'Still running', and get its result. Call it again until that comes."""
        if (task := self._task) is None:
            raise UserError("nothing has been started. After a restart of the server, call open_session")
        deadline = time.monotonic() + wait
        while not task.done.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL)
        return task.answer()

    async def cancel(self) -> str:
        """Stop the work that is running. A step with no verdict yet is taken back, and costs no budget."""
        if self._task is None or self._task.done.is_set():
            return "Nothing is running."
        threading.Thread(target=self._stop, args=(self._task,), daemon=True).start()
        return await self.wait()

    async def finish_session(
        self,
        context: Context,
        reflection: Annotated[Words, Field(description="What helped, what did not, and what you would try next.")],
    ) -> str:
        """End the session with your closing words. Do this before you export a report, or it is marked unfinished."""
        name, client = self._name(), _client(context)
        return await self._begin(
            "ending the session", lambda _: wording.standing(self._sittings.finish(name, reflection, client)), WAIT
        )

    async def export(
        self,
        file: Annotated[str, Field(description="A name in the output folder, such as submission.py or handin.zip.")],
        step: Annotated[int | None, Field(description="For a .py file. Default: the best step.")] = None,
        overwrite: Annotated[bool, Field(description="Replace a file of that name.")] = False,
        wait: Wait = WAIT,
    ) -> str:
        """Write a result into the output folder.

        A .py file is a kernel that runs without Warplog. A .zip is the course's hand-in, and .pdf or .html the report.
        """
        name = self._name()
        return await self._begin("exporting", lambda _: files.write(self._scope, name, file, step, overwrite), wait)

    def close(self) -> None:
        """The client has gone. A step that is being judged stays in the log, for the next one."""
        if self._task:
            self._task.keeps_step = True
            self._stop(self._task)
        self._sittings.judge.close()

    def _stop(self, task: ToolTask) -> None:
        task.cancelled = not task.done.is_set()
        while not task.done.is_set():  # again, in case the task was just starting a judge
            self._sittings.judge.interrupt()
            task.done.wait(1)

    async def _begin(self, title: str, work: Callable[[ToolTask], str], wait: float) -> str:
        self._require_idle()
        self._task = ToolTask(title, work)
        return await self.wait(wait)

    def _require_idle(self) -> None:
        if self._task and not self._task.done.is_set():
            raise UserError(f"the server is busy {self._task.progress}: call wait or cancel first")

    def _name(self) -> str:
        if self._opened is None:
            self._require_idle()
            raise UserError("no session is open: call open_session first")
        return self._opened

    def _kernel(self, code: str | None, file: str | None) -> Source:
        return files.read_kernel(self._scope, code, file, self._session().problem.cu_entry)

    def _session(self) -> Session:
        return self._scope.session(self._name())


def _client(context: Context) -> str:
    """The name and version that the client gave itself."""
    params = context.session.client_params
    name = f"{params.client_info.name} {params.client_info.version}" if params else ""
    return one_line(name, 80) or "an unnamed MCP client"
