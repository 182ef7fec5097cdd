"""Test models: from arrays, or from a seed with their inputs and expected outputs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lstmconv import ir, progress
from lstmconv.api.conversion import save
from lstmconv.api.model import Model, built_model
from lstmconv.api.summary import TensorInfo
from lstmconv.diagnostics import Note, note_fields
from lstmconv.errors import UsageError, titled
from lstmconv.executor import Executor
from lstmconv.formats.arrays import PathLike, save_arrays
from lstmconv.formats.catalog import NNAPI, target_format
from lstmconv.formats.files import Source
from lstmconv.formats.nnapi.c_suite import Vector, write_program
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.formats.options import VERBATIM, ExportOptions
from lstmconv.formats.publishing import make_folder, publish, refuse_foreign, staging
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array
from lstmconv.maker.choices import ActivationName, FeatureName, Kind
from lstmconv.maker.layer import Layer, layer_model
from lstmconv.maker.recipe import INTEGERS, Recipe
from lstmconv.maker.suite import suite


@dataclass(frozen=True, kw_only=True)
class Case:
    """A test model that `make` wrote, and the options that make it again."""

    model: Path
    inputs: Path
    expected: Path
    kind: Kind
    features: tuple[FeatureName, ...]
    activation: ActivationName
    seed: int
    notes: tuple[str, ...]
    diagnostics: tuple[Note, ...] = ()
    """These are the notes, with their codes."""


def build(layer: Layer) -> Model:
    """Make a model of one LSTM layer, to `run` or to `save` in any format."""
    with titled("cannot build the layer"):
        return built_model("the built layer", layer_model(layer))


def make(
    target: PathLike,
    *,
    kind: Kind = "sequence",
    features: Iterable[FeatureName] = (),
    activation: ActivationName = "tanh",
    batch: int = 2,
    steps: int = 7,
    input_size: int = 3,
    units: int = 5,
    projection_size: int = 4,
    seed: int = 0,
    all: bool = False,
    verify: bool = True,
) -> tuple[Case, ...]:
    """Write a model with random weights, and beside it inputs and the expected outputs.

    With `all`, write one for every combination of optional inputs that the format's operators
    take, and an index. Their names start with the target's. If the target is NNAPI's C, it becomes
    a program that runs them all on a device and checks their outputs.
    """
    path, wanted = Path(target), frozenset(features)
    format_, suffix = target_format(path)
    stem = path.name[: -len(suffix)]
    with titled(f"cannot make {path}"):
        # Before the recipe's own checks, whose hints would not help in these cases.
        if all and (wanted or (kind, activation) != ("sequence", "tanh")):
            why = f"{Option('all', True)} chooses the kind, the features and the activation itself"
            raise UsageError(why, hint="give only sizes and a seed")
        if format_ is not NNAPI and (integers := wanted.intersection(INTEGERS)):
            why = f"{min(integers)} stands for an operation of NNAPI, not of {format_.title}"
            hint = Hint("make a float model, and convert it with {}", Option("quantize", "int8"))
            raise UsageError(why, hint=hint)
        recipe = Recipe(
            kind=kind,
            features=wanted,
            activation=activation,
            batch=batch,
            steps=steps,
            inputs=input_size,
            units=units,
            outputs=projection_size,
            seed=seed,
        )
        if not all:
            return _write({stem: recipe}, path, path.name[len(stem) :], verify)
        recipes = suite(recipe, format_.name, format_.profile(ExportOptions()))
        named = {"-".join([stem, each.kind, *names]): each for names, each in recipes}
        make_folder(path.parent)
        program = path.name if format_ is NNAPI and NNAPI.is_code(path) else None
        return _write(named, path.with_name(f"{stem}.index.json"), suffix, verify, program)


def _write(
    recipes: Mapping[str, Recipe], main: Path, suffix: str, verify: bool, program: str | None = None
) -> tuple[Case, ...]:
    """Write all of the files, or none. `main` is the only model, or else the index."""
    with staging(main) as folder:
        items = progress.track(recipes.items(), "Making models")
        cases = [_write_case(recipe, folder / name, suffix, verify) for name, recipe in items]
        if not (folder / main.name).exists():
            index: dict[str, object] = {"schema": 1, "cases": [asdict(case) for case in cases]}
            if program:
                _write_program(recipes, folder / program)
                index["program"] = program
            text = json.dumps(index, indent=2, default=str)
            (folder / main.name).write_text(text + "\n", "utf-8")
            refuse_foreign(main, folder / main.name)  # the user did not name the index either
        publish(folder / main.name, main)
    return tuple(_placed(case, main.parent) for case in cases)


def _built(recipe: Recipe) -> tuple[ir.Model, dict[str, Array]]:
    model, feeds = recipe.build()
    return replace(model, annotations={**model.annotations, VERBATIM: True}), feeds


def _write_case(recipe: Recipe, stem: Path, suffix: str, verify: bool) -> Case:
    """The paths in the result are bare names."""
    model, feeds = _built(recipe)
    file, inputs, expected = (Path(stem.name + k) for k in (suffix, ".inputs.npz", ".expected.npz"))
    written = save(built_model(stem.name, model), stem.parent / file, verify=verify)
    save_arrays(_typed(feeds, written.inputs), stem.parent / inputs)
    save_arrays(_typed(Executor(model)(feeds), written.outputs), stem.parent / expected)
    return Case(
        model=file,
        inputs=inputs,
        expected=expected,
        kind=recipe.kind,
        features=tuple(recipe.listed),
        activation=recipe.activation,
        seed=recipe.seed,
        **note_fields(written.diagnostics),
    )


def _write_program(recipes: Mapping[str, Recipe], path: Path) -> None:
    with staging(path) as folder:
        items = progress.track(recipes.items(), f"Writing {path.name}")
        write_program([_vector(recipe, folder / name) for name, recipe in items], path)


def _vector(recipe: Recipe, stem: Path) -> Vector:
    """C cannot be read back, so the model is written again, as the graph file that its C holds."""
    (model, feeds), file = _built(recipe), stem.with_name(stem.name + NNAPI.suffix)
    save(built_model(stem.name, model), file, verify=False)
    document = parse(Source(memoryview(file.read_bytes()), file))
    return Vector(stem.name, document, feeds, Executor(model)(feeds))


def _typed(arrays: Mapping[str, Array], ports: Sequence[TensorInfo]) -> dict[str, Array]:
    """A format may lack an element type."""
    return {port.name: arrays[port.name].astype(port.dtype) for port in ports}


def _placed(case: Case, folder: Path) -> Case:
    paths = {name: folder / getattr(case, name) for name in ("model", "inputs", "expected")}
    return replace(case, **paths)
