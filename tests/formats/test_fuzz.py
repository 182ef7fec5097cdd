import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests import fuzzing


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return fuzzing.seeds(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("suffix", fuzzing.SUFFIXES)
def test_a_damaged_file_is_converted_or_cleanly_turned_down(suffix, originals, thorough):
    outcomes = set()

    @settings(
        derandomize=True,
        max_examples=250 if thorough else 80,
        deadline=None,
        database=None,
        phases=[Phase.generate],
    )
    @given(st.randoms(use_true_random=True))
    def attempt(random):
        outcomes.add(fuzzing.outcome(fuzzing.damaged(originals, suffix, random), random))

    attempt()
    assert {"converted", "rejected"} <= outcomes
