"""An editable install hides what a wheel leaves out, so this builds one and runs it elsewhere."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest

pytestmark = pytest.mark.slow
FOLDERS = ("mixlens", "tasks", "models", "interp")


def run(*command, cwd=None):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(root, tmp_path_factory):
    """The project without its links, which installing must not need."""
    copy = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(
            root / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", *FOLDERS)
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def install(requirement, folder):
    """A new environment that borrows this one's libraries, but not its mixlens."""
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "--no-deps", requirement)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    return folder / "bin"


def test_a_clone_runs_from_its_root_beside_an_installed_wheel(source, wheel, tmp_path):
    code = "import mixlens as ml, inspect; print(inspect.getfile(ml.MarkovMixture))"
    where = run(install(wheel, tmp_path) / "python", "-c", code, cwd=source)
    assert where.strip() == str(source / "tasks" / "markov.py")


def test_wheel_holds_every_source_file(source, wheel):
    files = [file for name in FOLDERS for file in (source / name).rglob("*") if file.is_file()]
    names = {file.relative_to(source).as_posix().removeprefix("mixlens/") for file in files}
    assert {f"mixlens/{name}" for name in names} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_runs_beside_a_users_own_modules(source, wheel, tmp_path, route):
    requirement = wheel
    if route == "git":
        repository = shutil.copytree(source, tmp_path / "repository")
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
            run("git", *words, cwd=repository)
        requirement = f"git+file://{repository}"
    programs, work = install(requirement, tmp_path / "env"), tmp_path / "work"
    work.mkdir()
    for name in ("models.py", "tasks.py"):
        (work / name).write_text("raise RuntimeError('the wrong module')")
    where = run(programs / "python", "-c", "import mixlens; print(mixlens.__file__)", cwd=work)
    assert where.startswith(str(tmp_path))
    printed = run(programs / "mixlens", "study", "markov", "--dry-run", cwd=work)
    assert tomllib.loads(printed)["task"]["kind"] == "markov"
    small = ["--set", "steps=2", "--set", "length=8", "--set", "sweep.n_chains=2,4"]
    run(programs / "python", "-m", "mixlens", "study", "markov", *small, cwd=work)
    assert (work / "out/markov/figures/phase_diagram.png").is_file()
    assert "<script" in (work / "out/markov/report.html").read_text()
