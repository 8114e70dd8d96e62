import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_model_files():
    """Every model file is imported under one name, and torch.compile remembers the first module of a name."""
    if dynamo := sys.modules.get("torch._dynamo.symbolic_convert"):
        getattr(dynamo._import_module, "cache_clear", lambda: None)()
