"""Run the tests with each dependency at the lowest version that `pyproject.toml` admits.

    python scripts/check_lowest_versions.py [--venv FOLDER] [pytest's arguments]

The environment takes several GB, and is kept for the next run.
"""

import argparse
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def lowest_versions() -> list[str]:
    """Each lower bound as a pin. A resolver would silently step over one that cannot be met."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = project["dependencies"] + project["optional-dependencies"]["dev"]
    return [requirement.replace(">=", "==") for requirement in required]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-lowest")
    options, for_pytest = parser.parse_known_args()
    programs = options.venv.resolve() / ("Scripts" if os.name == "nt" else "bin")
    python = programs / "python"
    if not programs.exists():
        venv.create(options.venv, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    install = [python, "-m", "uv", "pip", "install", "--python", python, "--editable", ROOT]
    subprocess.run([*install, *lowest_versions()], check=True)
    path = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    tests = subprocess.run([python, "-m", "pytest", *for_pytest], cwd=ROOT, env=os.environ | path)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
