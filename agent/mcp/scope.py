"""What an agent may reach: the problems, sessions and files that the user allowed when starting the server."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import agent
from agent.errors import UserError
from agent.loop import batch, prompting, starts
from agent.worklog import Session, find_sessions, read_session
from problems import catalog
from problems.spec import ProblemSpec

_PACKAGES = [Path(agent.__file__).resolve().parents[1] / name for name in ("agent", "problems", "sandbox", "warplog")]


class Scope:
    def __init__(self, named: Sequence[str], start: str | None, log_dir: Path, output_dir: Path) -> None:
        """`named` are the problems on the command line. They are read now, so a later edit does not reach a judge."""
        self.log_dir, self.output_dir = log_dir.resolve(), output_dir.resolve()
        gathered = batch.gather(named) if named else batch.Batch()
        self.skipped = gathered.skipped
        self._named = {problem.ref.name: problem for problem in gathered.problems}
        if len(self._named) < len(gathered.problems):
            raise UserError("two of the problems have the same name, so an agent could not tell them apart: rename one")
        self.problems = {name: catalog.resolve(name) for name in catalog.builtin_names()} | self._named
        self._start = start
        if start is not None and (not self._named or (start != "best" and gathered.several)):
            raise UserError("--start needs its problem: name just that one, as in `agent mcp gemm --start best`")
        for problem in self._named.values():
            starts.choose(problem, start)
        self._keep_output_from_code(named)

    def problem(self, name: str) -> ProblemSpec:
        if name not in self.problems:
            raise UserError(
                f"{name[:200]!r} is not one of this server's problems: {', '.join(self.problems)}. "
                "Only the user can add one, with `agent mcp PROBLEM`"
            )
        return self.problems[name]

    def start_of(self, problem: ProblemSpec) -> str | None:
        """The user's `--start`, which is for the problems that they named."""
        return self._start if problem.ref.name in self._named else None

    def sessions(self) -> list[Session]:
        """Those that may be opened, the newest first."""
        found = []
        for folder in find_sessions(self.log_dir):
            with suppress(UserError):
                found.append(self.session(folder.name))
        return sorted(found, key=lambda session: session.created, reverse=True)

    def session(self, name: str) -> Session:
        return self.admit(read_session(self.session_folder(name)))

    def session_folder(self, name: str) -> Path:
        folder = _entry(self.log_dir, name)
        if link := next((path for path in folder.rglob("*") if path.is_symlink()), None):
            raise UserError(f"{link} is a symbolic link, and could lead out of the log folder: remove it")
        return folder

    def admit(self, session: Session) -> Session:
        """A log carries its problem's files, which a judge runs unconfined, and may carry the shipped kernels."""
        known = self.problems.get(session.problem.ref.name)
        if known is None or known.ref != session.problem.ref:
            raise UserError(
                f"the problem in {session.name} is not built in, and is not the same as one that the user named "
                "when starting this server. Start a new session, or ask the user to name that problem"
            )
        shown = (step for step in session.steps if step.author != "starter" and not step.client)
        is_recorded = known.ref.kind == "builtin" and session.name.startswith("h100-")  # as in a clone's logs/
        has_ladder = any(starts.rests_on_ladder_now(known, step) for step in shown)
        if is_recorded or (has_ladder and not prompting.may_see_ladder(session)):
            raise UserError(
                f"{session.name} holds kernels that ship with Warplog, and an agent sees those only when the user "
                "starts from one. Start a new session"
            )
        return session

    def file(self, name: str) -> Path:
        """A file directly in the output folder."""
        return _entry(self.output_dir, name)

    def _keep_output_from_code(self, named: Sequence[str]) -> None:
        """An export is an agent's code. It must not land where it would later run unconfined."""
        files = [Path(name).expanduser().resolve() for name in named if name not in catalog.builtin_names()]
        for code in (*_PACKAGES, *filter(Path.exists, files)):
            if code.parent == self.output_dir or self.output_dir.is_relative_to(code):
                raise UserError(
                    f"--output-dir {self.output_dir} would let an agent write in or beside {code}, which runs "
                    "unconfined: give it a folder of its own"
                )


def _entry(folder: Path, name: str) -> Path:
    """`name` directly in `folder`. Its whole path will do too."""
    bare = name.removeprefix(f"{folder}/")
    if not re.fullmatch(r"\w[\w .+-]*", bare) or len(bare.encode()) > 200:
        raise UserError(f"{name[:200]!r} is not a plain name in {folder}: give a short name with no folder in it")
    if (folder / bare).is_symlink():
        raise UserError(f"{folder / bare} is a symbolic link, and could lead out of {folder}: use another name")
    return folder / bare
