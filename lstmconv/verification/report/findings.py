"""What a report is drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass

from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.result import Verification


@dataclass(frozen=True)
class Findings:
    verification: Verification
    reference: ModelUnderTest
    other: ModelUnderTest
    results: Sequence[ComparisonResult]
    notes: Sequence[str]

    @property
    def first(self) -> Comparison | None:
        """Return the comparison that calls both models alike, if they could be compared."""
        return self.results[0].comparison if self.results else None
