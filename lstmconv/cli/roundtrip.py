"""`lstmconv roundtrip`"""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Exit, Option

import lstmconv
from lstmconv.api.keywords import RoundtripKeywords
from lstmconv.choices import FormatName
from lstmconv.cli import options, terminal
from lstmconv.cli.failures import BAD_INPUT, DIFFERENT, FAILED, REFUSED

if TYPE_CHECKING:
    from lstmconv import Trip

# The first of these that happened gives the exit code.
_EXIT_CODES = {"different": DIFFERENT, "error": FAILED, "invalid": BAD_INPUT, "refused": REFUSED}


Format = StrEnum("Format", get_args(FormatName))  # type: ignore[misc]


@options.with_flags(RoundtripKeywords)
def roundtrip(
    paths: Annotated[list[Path], Argument(help="Models, or folders to search for them.")],
    via: Annotated[
        list[Format] | None,
        Option(case_sensitive=False, help="By default, each other format. Repeatable."),
    ] = None,
    jobs: Annotated[int | None, Option(help="Processes. By default, one for each core.")] = None,
    junit: Annotated[
        Path | None, Option(metavar="FILE.xml", help="Write the results as JUnit XML.")
    ] = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Convert models to the other formats and back, and verify both steps."""
    formats: list[Any] = [str(each) for each in via or ()]
    trips = lstmconv.roundtrip(paths, via=formats, jobs=jobs, junit=junit, **keywords)
    counts: Counter[str] = Counter(trip.outcome for trip in trips)
    if as_json:
        terminal.show_json({"counts": counts, "trips": trips})
    else:
        _show(trips)
        terminal.echo(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    raise Exit(next((code for outcome, code in _EXIT_CODES.items() if counts[outcome]), 0))


def _show(trips: Sequence["Trip"]) -> None:
    for trip in (each for each in trips if each.message):
        for line in f"{trip.model}{f' via {trip.via}' if trip.via else ''}: {trip.message}".split(
            "\n"
        ):
            terminal.echo(line, err=True)
    terminal.show_table(("model", "via", "outcome", "largest error", "seconds"), map(_row, trips))


def _row(trip: "Trip") -> Sequence[object]:
    error = "" if trip.max_error is None else f"{trip.max_error:.2g}"
    return trip.model, trip.via or "", trip.outcome, error, f"{trip.seconds:.1f}"
