"""Which of a file's signatures are converted, and under what names."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from lstmconv.errors import Problem, UnsupportedError, UsageError
from lstmconv.formats.catalog import DEFAULT_SIGNATURE, SignatureInfo
from lstmconv.formats.options import MICRO_PROFILES, ReadOptions
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model
from lstmconv.pipeline.job import Job


def choose(job: Job) -> ReadOptions:
    """Settle the job's own signature, and give the options to read it with."""
    found, options = _signatures(job), job.options.read
    listed, key = ", ".join(map(repr, found)), options.signature
    if key is not None and key not in found:
        hint = f"one of {listed}" if found else Hint("leave {} out", Option("signature"))
        if job.format and job.format.has_signatures:
            raise UsageError(f"the file has no signature {key!r}", hint=hint)
        job.diagnostics.note(
            "option-ignored", f"{Option('signature')} is ignored, as {job.name} has no signatures"
        )
        key = None
    if key is None and len(found) > 1 and not _keeps_all(job):
        if DEFAULT_SIGNATURE not in found:
            hint = Hint("{}, or another of {}", Option("signature", next(iter(found))), listed)
            raise UsageError("the file has several signatures", hint=hint)
        text = (
            f"of the signatures {listed}, {DEFAULT_SIGNATURE!r} is read; "
            f"{Option('signature')} chooses"
        )
        job.diagnostics.note("signature-chosen", text)
    usual = DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in found else next(iter(found), None)
    job.signature = usual if key is None else key
    if _keeps_all(job):
        return _options_for(job, job.signature)
    return replace(options, signature=job.signature)


def add_others(job: Job) -> None:
    """Each further signature goes through the stages that this one has been through."""
    found = _signatures(job)
    keys = [key for key in found if key != job.signature]
    if _keeps_all(job):
        try:
            _check_variables(found)
            job.others = [_converted(job, key) for key in keys]
            return
        except UnsupportedError as error:
            if job.signature != DEFAULT_SIGNATURE:
                raise
            why = error.problems[0].why
            job.diagnostics.note(
                "signature-dropped", f"only {job.signature!r} is converted, as {why}"
            )
    elif keys and job.options.read.signature:
        listed = ", ".join(map(repr, keys))
        job.diagnostics.note("signature-dropped", f"these signatures are not converted: {listed}")
    for key in keys:
        for name in sorted(found[key].changes & found[job.signature or ""].uses):
            text = (
                f"{key!r} no longer changes the variable {name!r}, which starts from "
                "its first value"
            )
            job.diagnostics.note("variable-frozen", text)
    if job.to.format.has_signatures and job.signature not in (None, written_as(job)):
        text = f"the signature {job.signature!r} is named {written_as(job)!r}"
        job.diagnostics.note("signature-renamed", text)


def models(job: Job) -> dict[str, Model]:
    """What goes into the file, in the source's order."""
    jobs = {each.signature: each for each in (job, *job.others)}
    ordered = [jobs[key] for key in _signatures(job) if key in jobs] or [job]
    return {written_as(job) if each is job else str(each.signature): each.model for each in ordered}


def written_as(job: Job) -> str:
    """A signature that the user picked becomes the default one."""
    return DEFAULT_SIGNATURE if job.options.read.signature or not job.signature else job.signature


def _signatures(job: Job) -> Mapping[str, SignatureInfo]:
    return job.format.signatures(job.source) if job.format and job.source else {}


def _keeps_all(job: Job) -> bool:
    """Unless an option is about one signature's tensors. TFLite Micro runs only the first."""
    options, read = job.options, job.options.read
    narrowed = read.signature or read.keep_outputs or read.cut_inputs or options.state_pairs
    fits = (
        job.destination
        and job.to.format.has_signatures
        and options.export.profile not in MICRO_PROFILES
    )
    return bool(fits and not narrowed and options.calibration is None)


def _options_for(job: Job, key: str | None) -> ReadOptions:
    """Without the options for inputs that only other signatures have."""
    found, options = _signatures(job), job.options.read
    foreign = (
        {name for each in found.values() for name in each.inputs} - found[key].inputs
        if key
        else set()
    )
    shapes, constants = (
        {name: each for name, each in given.items() if name not in foreign}
        for given in (options.shapes, options.constants)
    )
    return ReadOptions(shapes, constants, key)


def _check_variables(found: Mapping[str, SignatureInfo]) -> None:
    for (writer, a), (reader, b) in itertools.permutations(found.items(), 2):
        for name in sorted(a.changes & b.uses):
            why = f"the signatures {reader!r} and {writer!r} share the variable {name!r}"
            raise UnsupportedError(
                why, hint=Hint("{}, to convert one alone", Option("signature", reader))
            )


def _converted(job: Job, key: str) -> Job:
    other = job.restarted(_options_for(job, key))
    other.destination, other.options = job.destination, replace(other.options, inputs=None)
    try:
        other.run(list(job.after))
    except UnsupportedError as error:
        hint = Hint("{}, to convert that alone", Option("signature", job.signature))
        error.problems = [Problem(f"in {key!r}, {p.why}", p.at, hint) for p in error.problems]
        raise
    job.diagnostics.extend(other.diagnostics)
    return other
