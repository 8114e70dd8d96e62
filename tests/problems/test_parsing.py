import gc
import time
from concurrent.futures import ThreadPoolExecutor

from problems.parsing import parsed


def test_threads_parse_side_by_side():
    """A collection in the middle of a parse lets another thread run, which some Pythons do not survive."""

    def let_others_run(phase, info):
        time.sleep(1e-4)

    code = "x = " + "+".join(["f(a[1])"] * 200)
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda _: bool(parsed(code)), range(100)))
    finally:
        gc.callbacks.remove(let_others_run)
