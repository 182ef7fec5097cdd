"""Writes legal models as a file in a staging folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lstmconv import progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.catalog import FileFacts, Format
from lstmconv.formats.files import new_folder
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.profile import Profile
from lstmconv.formats.recorded import with_record
from lstmconv.ir import Model


@dataclass(frozen=True)
class Destination:
    format: Format
    options: ExportOptions
    path: Path
    folder: Path
    """Files are staged here, and removed with it."""

    @property
    def profile(self) -> Profile:
        return self.format.profile(self.options)


@dataclass(frozen=True)
class Staged:
    path: Path
    """This has a folder of its own, with the files that go beside it."""
    model_path: Path
    """Where source code holds a model file, that file is staged too, to be read back and run."""
    facts: FileFacts


def write(models: Mapping[str, Model], to: Destination, diagnostics: Diagnostics) -> Staged:
    """Write a legal model for each signature."""
    if to.profile.has_self_test:
        from lstmconv.pipeline.sample_calls import with_sample_calls

        models = {key: with_sample_calls(model) for key, model in models.items()}
    names = [f"model{to.format.suffix}"] * to.format.is_code(to.path) + [to.path.name]
    paths, recorded = [new_folder(to.folder) / name for name in names], with_record(models)
    with progress.step(f"Writing {to.path}"):
        facts = [to.format.write(recorded, path, to.options, diagnostics) for path in paths]
    if excluded := to.options.without_ops:
        to.format.operator_names.check_file(excluded, paths[0], to.profile)
    return Staged(paths[-1], paths[0], facts[0])


def note_lost_annotations(model: Model, to: Destination, diagnostics: Diagnostics) -> None:
    held = {key: each for key, each in model.annotations.items() if each and key[0] != "_"}
    lost = (
        f"{key} {', '.join(map(repr, each))}" if isinstance(each, dict) else key
        for key, each in held.items()
    )
    if held:
        text = f"{to.format.title} has no place for the source's {'; '.join(lost)}"
        diagnostics.note("metadata-dropped", text)
