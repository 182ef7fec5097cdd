"""A hint is written in the syntax of whoever called."""

import pytest

import lstmconv
from lstmconv.cli.options import as_flags
from lstmconv.hints import Option
from tests.support import FIXTURES


@pytest.mark.parametrize(
    ("option", "keyword", "flags"),
    [
        (Option("shapes", {"x": (1, 50)}), "shapes={'x': (1, 50)}", "--shape x=1,50"),
        (Option("constants", {"a b": 2}), "constants={'a b': 2}", "--set 'a b=2'"),
        (
            Option("keep_outputs", ["y", "z"]),
            "keep_outputs=['y', 'z']",
            "--keep-output y --keep-output z",
        ),
        (Option("verify", False), "verify=False", "--no-verify"),
        (Option("drop_cell_clip", True), "drop_cell_clip=True", "--drop-cell-clip"),
        (Option("lstm", "loop"), "lstm='loop'", "--lstm loop"),
    ],
)
def test_an_option_in_both_syntaxes(option, keyword, flags):
    assert (str(option), as_flags(option)) == (keyword, flags)


def test_each_caller_is_told_in_its_own_syntax(command):
    source = FIXTURES / "pytorch_crnn.onnx"
    assert "--shape image=1,1,16,100" in command("convert", source, "m.nnapi.json").stderr
    with pytest.raises(lstmconv.UnsupportedError) as caught:
        lstmconv.convert(source, "m.nnapi.json")
    assert "shapes={'image': (1, 1, 16, 100)}" in caught.value.problems[0].hint
