"""`--quantize`, `--calibration` and `--float-io`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lstmconv import ir
from lstmconv.api.opening import Arrays, named_arrays
from lstmconv.api.subjects import check_choice
from lstmconv.errors import Error, UsageError
from lstmconv.passes.quantize import calibration, precision
from lstmconv.passes.quantize.precision import INTEGERS, Precision
from lstmconv.passes.state.modes import state_pairs
from lstmconv.passes.target import Form, Target


@dataclass(frozen=True)
class Quantizing:
    to: Precision | None
    samples: Arrays | None
    float_io: bool

    def __post_init__(self) -> None:
        if self.to is not None:
            check_choice("precision", self.to, Precision)
        given = {"--calibration": self.samples is not None, "--float-io": self.float_io}
        for option, is_given in given.items():
            if is_given and self.to not in INTEGERS:
                hint = "leave it out; --inputs gives arrays to verify on"
                raise UsageError(f"{option} needs --quantize int8 or int16x8", hint=hint)

    def apply(
        self,
        model: ir.Model,
        named_pairs: Mapping[str, str],
        target: Target,
        form: Form,
        notes: list[str],
    ) -> tuple[ir.Model, Mapping[str, Any] | None]:
        """The model in the precision that was asked for, and the arrays that calibrated it."""
        if self.to is None:
            return model, None
        source, model = model, precision.in_float32(model, notes)
        if self.to not in INTEGERS:
            return precision.with_weights_in(model, self.to, target), None
        pairs = list(state_pairs(model, named_pairs).items())
        arrays = self._arrays(model, pairs)
        feeds = calibration.samples(model, calibration.as_real(source, arrays), pairs)
        options: Any = {"form": form, "pairs": pairs, "float_io": self.float_io}
        return precision.in_integers(model, self.to, target, feeds, notes, **options), arrays

    def _arrays(self, model: ir.Model, pairs: calibration.Pairs) -> Mapping[str, Any]:
        layout = calibration.layout(model, pairs)
        needed = tuple(port for k, port in enumerate(model.inputs) if k not in dict(pairs))
        if self.samples is None:
            why = f"--quantize {self.to} needs samples of the model's inputs"
            raise UsageError(why, hint=f"--calibration with {layout}")
        try:
            return named_arrays(self.samples, replace(model, inputs=needed))
        except Error as error:
            error.problems = [replace(problem, hint=layout) for problem in error.problems]
            raise
