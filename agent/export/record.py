"""What a verdict says was checked, as the record that an export carries."""

import ast
import contextlib
from collections.abc import Mapping
from typing import Any

from sandbox.verdict import Verdict


def checked(verdict: Verdict | None) -> dict[str, Any]:
    """The part of the record that comes from the judge. `unchecked` is the reason to give if it has no calls."""
    record: dict[str, Any] = {
        "device": "",
        "architecture": "cpu",
        "interpreted": False,
        "sizes_vary": False,
        "overwrites_upstream": False,
        "unchecked": "the kernel has passed no check",
        "calls": [],
    }
    if verdict is None or verdict.status != "ok":
        return record
    on_gpu = verdict.device != "cpu"
    record |= {
        "device": verdict.device,
        "architecture": (verdict.environment and verdict.environment.arch) or ("an unknown GPU" if on_gpu else "cpu"),
        "interpreted": verdict.execution == "interpreted",
        "sizes_vary": verdict.size == "full",
        "overwrites_upstream": verdict.overwrites_upstream,
        "unchecked": "" if verdict.checked_calls else "the log does not say which shapes were checked",
    }
    slower = _slower(verdict) if on_gpu else []
    for call in verdict.checked_calls:
        record["calls"].append(call.model_dump() | ({"slower": True} if call.params in slower else {}))
    if not verdict.checked_calls:
        record["redraw"] = {
            "size": verdict.size,
            "test_shapes": verdict.check == "equal-work",
            "shrunk": _shrunk(verdict) if verdict.size == "small" else [],
            "neighbours": [neighbour.params for neighbour in verdict.neighbours],
            "not_run": verdict.unchecked,
            "slower": slower,
        }
    return record


def _slower(verdict: Verdict) -> list[Mapping[str, Any]]:
    """The shapes on which the baseline won: beyond the noise, where that is known."""
    return [
        *(case.params for case in verdict.cases if case.speedup and case.speedup.high < 1),
        *(each.params for each in verdict.neighbours if each.speedup is not None and each.speedup < 1),
    ]


def _shrunk(verdict: Verdict) -> list[Mapping[str, Any]]:
    """The first shape of a verdict at the small size. One that was not timed gives only its name, such as `n=16`."""
    if verdict.cases:
        return [verdict.cases[0].params]
    for name in (accuracy.case for accuracy in verdict.accuracy):
        with contextlib.suppress(SyntaxError, ValueError):
            match ast.parse(f"shape({'' if name == 'default' else name})", mode="eval").body:
                case ast.Call(args=[], keywords=keywords):
                    return [{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}]
    return []
