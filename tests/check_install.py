"""Installs cutile from a wheel and from a git URL of the last commit, and runs its demo outside the checkout.

Each install goes to a new environment that borrows this one's dependencies, so nothing large is downloaded.
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

ONLY_CUTILE = """
import importlib.metadata, importlib.util, sys
import cutile.grammar.parser, cutile.lowering.pipeline
assert cutile.__file__.startswith(sys.prefix), cutile.__file__
tops = {file.parts[0] for file in importlib.metadata.files("cutile")}
assert {top for top in tops if not top.endswith(".dist-info")} == {"..", "cutile"}, tops
for name in ("grammar", "lowering", "tests", "benchmarks", "examples"):
    assert importlib.util.find_spec(name) is None, name
"""


def run(*command, cwd):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True)


def pip(*words, cwd):
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words, cwd=cwd)


def check(requirement, folder):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    pip("--python", python, "install", "--no-deps", requirement, cwd=folder)
    # Plain paths, so that this environment's own .pth files, the editable cutile among them, are not read.
    here = Path(sysconfig.get_path("purelib"))
    site = next(folder.glob("env/lib/python*/site-packages"))
    (site / "borrowed.pth").write_text(f"{here}\n{here / 'nvidia_cutlass_dsl/dsl_packages'}\n")
    run(python, "-c", ONLY_CUTILE, cwd=folder)
    for name in ("grammar", "lowering"):
        (folder / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")
    run(python, "-m", "cutile", "lower", ROOT / "examples/matmul.tile", "--to", "tile", cwd=folder)
    run(folder / "env/bin/cutile", "demo", cwd=folder)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        clone, from_wheel, from_git = (Path(temporary, name) for name in ("clone", "wheel", "git"))
        run("git", "clone", "--quiet", ROOT, clone, cwd=temporary)
        pip("wheel", "--no-deps", "--wheel-dir", from_wheel, clone, cwd=temporary)
        check(next(from_wheel.glob("*.whl")), from_wheel)
        check(f"git+{clone.as_uri()}", from_git)
    print("cutile installs and runs from a wheel and from a git URL")


if __name__ == "__main__":
    main()
