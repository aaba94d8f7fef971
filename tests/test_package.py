"""What a user installs, and the example that a user copies."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import natloss as nl
from benchmarks import headlines

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_learns_the_digits(capsys):
    runpy.run_path(ROOT / "examples/digits.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "1.000 bit" in printed
    assert "2.302585" in printed
    by_loop, by_classifier = map(float, re.findall(r"accuracy ([\d.]+)%", printed))
    assert by_loop > 95 and by_classifier > 95


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, route):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=project)
        (source,) = (project / "dist").glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step, cwd=project)
        source = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source, cwd=tmp_path)

    script = "import natloss as nl; print(nl.__file__, nl.entropy([0.5, 0.5], base=2))"
    printed = run(sys.executable, "-c", script, cwd=site).strip()
    assert printed == f"{site / 'natloss' / '__init__.py'} 1.0"
    for name in ("py.typed", "_reporting/page.html", "scoring/page.html", "lm/page.html"):
        assert (site / "natloss" / name).exists()
    assert (site / "bin/natloss").exists()


def test_the_reference_has_every_public_module_and_name():
    reference = (ROOT / "docs/reference.md").read_text()
    modules = {path.stem for path in (ROOT / "src/natloss").glob("[!_]*")} - {"py", "cli"}
    shown = re.findall(r"automodule:: natloss\.(\w+)", reference)
    assert set(shown) == modules
    assert {name for name in dir(nl) if name[0] != "_"} - {*modules, "cli"} == set(nl.__all__)
    assert all(getattr(nl, name).__doc__ for name in nl.__all__)


def test_the_readme_has_the_figures_of_the_performance_page():
    assert headlines.text() in (ROOT / "README.md").read_text("utf-8")
