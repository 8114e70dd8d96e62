import gc
import os
import shutil
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.trust.judging")
settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_", "WARPLOG_", "FORCE_COLOR"))]:
    del os.environ[name]

# A shell starts a background job with Ctrl-C ignored, and every process that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _none_of_the_users_settings(tmp_path_factory):
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        os.environ[name] = str(tmp_path_factory.mktemp("home"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would search torch and transformers, for a fifth of a second


def pytest_collection_modifyitems(config, items):
    has_gpu = os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi") is not None
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs only with --slow"))
