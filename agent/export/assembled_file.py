"""The text of an assembled model: the frame, and after it one block for each kernel."""

import ast
import pprint
import textwrap
from pathlib import Path
from typing import Any

from agent.export.operator_file import literal
from sandbox.verdict import Verdict

_BLOCK = """

_add_kernel(
    {name!r},
    limits={limits!r},
    calls=[
{calls}    ],
    export={export},
)
"""


def frame() -> str:
    """A file whose `apply` changes nothing."""
    return (Path(__file__).with_name("runtime") / "swaps.py").read_text(encoding="utf-8")


def block(name: str, swap: dict[str, Any], export: str, verdict: Verdict) -> str:
    """`swap` is the manifest's entry for the problem. Each size is limited to the range that `verdict` checked."""
    checked = [call.params for call in verdict.checked_calls]
    columns = {size: [int(params[size] or 0) for params in checked] for size in checked[0]}
    limits = {size: (min(column), max(column)) for size, column in columns.items()}
    return _BLOCK.format(name=name, limits=limits, calls="".join(map(_call, swap["calls"])), export=literal(export))


def _call(call: dict[str, Any]) -> str:
    values = {key: call[key] for key in ("modules", "types")}
    values |= {key: ast.literal_eval(call[key]) for key in ("signature", "settings", "traced")}
    shown = (f"{key}={pprint.pformat(value, width=100, compact=True)},\n" for key, value in values.items())
    lines = textwrap.indent("".join(shown), " " * 12)
    lines += "".join(f"            {key}={literal(call[key])},\n" for key in ("source", "reads") if key in call)
    return f"        dict(\n{lines}        ),\n"
