import subprocess

import pytest

import lstmconv
from tests.formats.nnapi.native import STRICT


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorder")
    lstmconv.write_recorder(folder)
    sources = sorted(folder.glob("*.c"))
    library = folder / "libneuralnetworks.so"
    subprocess.run(["cc", *STRICT, "-shared", "-fPIC", "-o", library, *sources], check=True)
    return folder
