import pytest
from sites.world import World


@pytest.fixture
def world(monkeypatch, no_report):
    world = World()
    world.serve_sites(monkeypatch)
    return world
