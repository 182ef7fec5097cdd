import pytest

from lstmconv.verification.matching import matched
from lstmconv.verification.matching.driver import GraphMatch


@pytest.fixture(autouse=True)
def bounds_alone(monkeypatch):
    """These tests put an error into a graph, to stand for a runtime's. So matching is left out."""
    monkeypatch.setattr(matched, "match", lambda *arguments: GraphMatch({}))
