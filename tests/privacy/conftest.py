import random

import pytest
from sites.conftest import world  # noqa: F401


@pytest.fixture
def seeded_secrets(monkeypatch):
    """The operating system's keys become repeatable, though they still owe nothing to a run's seed."""
    source = random.Random(2024)
    monkeypatch.setattr("thinwire.privacy.objective.secret_key", lambda: source.randbytes(32))
    return source
