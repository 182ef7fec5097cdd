"""Run a command in the checkout's own environment, `.venv`, setting that up first if need be.

python3 scripts/with_env.py lstmconv --help
python3 scripts/with_env.py pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
EXTRAS = {"lstmconv": "", "ruff": "[lint]", "mypy": "[lint]", "lint-imports": "[lint]"}


def prepare(extras: str) -> None:
    requirements = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = ENVIRONMENT / f"installed{extras}-{requirements[:16]}"
    if stamp.exists() or (not extras and any(ENVIRONMENT.glob(f"installed*-{requirements[:16]}"))):
        return
    print(f"Installing lstmconv{extras} into {ENVIRONMENT}", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    install = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}"]
    if subprocess.run(install, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The installation failed; pip's message is above.")
    stamp.touch()


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs on whatever Python the user has)
        sys.exit("lstmconv needs Python 3.11 or later.")
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    program, *arguments = sys.argv[1:]
    prepare(EXTRAS.get(program, "[test]"))
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])
    return subprocess.run(
        [PROGRAMS / program, *arguments], env=os.environ | {"PATH": path}
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
