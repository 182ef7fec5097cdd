"""Round trips and verifications as JUnit XML, which CI systems show as tests."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from lstmconv.api.trip import Trip
from lstmconv.formats.publishing import publish, staging
from lstmconv.verification.result import Verification

_TAGS = {"different": "failure", "refused": "failure", "invalid": "error", "error": "error"}
_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def write_junit(trips: Sequence[Trip], path: Path) -> None:
    counts = Counter(_TAGS.get(trip.outcome) for trip in trips)
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="lstmconv roundtrip",
        tests=str(len(trips)),
        failures=str(counts["failure"]),
        errors=str(counts["error"]),
        time=f"{sum(trip.seconds for trip in trips):.3f}",
    )
    for trip in trips:
        name = f"via {trip.via}" if trip.via else "read"
        model, seconds = _text(str(trip.model)), f"{trip.seconds:.3f}"
        case = SubElement(suite, "testcase", classname=model, name=name, time=seconds)
        if tag := _TAGS.get(trip.outcome):
            SubElement(case, tag, message=trip.outcome).text = _text(trip.message)
        else:
            lines = [f"{trip.outcome}, largest error {trip.max_error:.2g}", *trip.notes]
            SubElement(case, "system-out").text = _text("\n".join(lines))
    indent(root)
    ElementTree(root).write(path, "utf-8", xml_declaration=True)


def write_verification(
    found: Verification | None, command: str, model: str, path: Path | None
) -> None:
    """Write one test for the verdict, and one for the task if that was measured."""
    if not (found and path):
        return
    diagnosis, task = found.diagnosis, found.task
    verdict = f"{found.verdict}: {diagnosis.summary}" if diagnosis else found.verdict
    tests = {"verdict": (bool(diagnosis), "\n".join([verdict, *found.notes]))}
    tests |= {task.metric: (bool(task.shortfall), str(task))} if task else {}
    root, failures = Element("testsuites"), sum(fails for fails, _ in tests.values())
    counts = {"tests": str(len(tests)), "failures": str(failures), "errors": "0"}
    suite = SubElement(root, "testsuite", {"name": f"lstmconv {command}", **counts})
    properties = SubElement(suite, "properties")
    for name in ("metric", "reference", "other", "samples") if task else ():
        SubElement(properties, "property", name=f"task.{name}", value=str(getattr(task, name)))
    for name, (fails, text) in tests.items():
        case = SubElement(suite, "testcase", classname=_text(model), name=name)
        message = {"message": _text(text.partition("\n")[0])} if fails else {}
        SubElement(case, "failure" if fails else "system-out", message).text = _text(text)
    indent(root)
    with staging(path) as folder:
        ElementTree(root).write(folder / path.name, "utf-8", xml_declaration=True)
        publish(folder / path.name, path)


def _text(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
