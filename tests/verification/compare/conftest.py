import pytest

from lstmconv.verification.matching import review
from lstmconv.verification.matching.driver import GraphMatch


@pytest.fixture(autouse=True)
def bounds_alone(monkeypatch):
    """These tests put an error into a graph, to stand for a runtime's. So matching is left out."""
    monkeypatch.setattr(review, "match", lambda *arguments: GraphMatch({}))
