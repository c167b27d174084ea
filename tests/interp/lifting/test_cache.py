import sys
from pathlib import Path

import pytest

import mixlens as ml
from mixlens.interp import cache

STUDY = {
    "task": {"n_chains": 2, "length": 8},
    "model": {"d_model": 8, "n_heads": 2},
    "train": {"steps": 1},
    "analyses": {"behaviour": {"n_sequences": 4, "checkpoints": 1}},
}


@pytest.fixture
def edit(monkeypatch):
    """Makes one file read as if a line had been added to it."""
    read = Path.read_bytes

    def change(file):
        monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.resolve() == file))
        cache._code.cache_clear()

    yield change
    cache._code.cache_clear()


def test_an_edit_to_any_source_file_invalidates_the_cache(edit, root, tmp_path):
    def entries():
        ml.run_study(STUDY, tmp_path, jobs=1, progress=False)
        return len(list(tmp_path.glob("runs/**/cache/*")))

    assert (entries(), entries()) == (1, 1)
    edit(root / "mixlens/seeds.py")
    assert entries() == 2
    loaded = [module for name, module in sys.modules.items() if name.split(".")[0] == "mixlens"]
    files = {Path(module.__file__).resolve() for module in loaded} | {
        *root.glob("models/**/*.[ch]")
    }
    assert len(files) > 100
    assert files <= set(cache.source_files())
    keys = set()
    for file in (some := sorted(files)[::12]):
        edit(file)
        keys.add(cache._code())
    assert len(keys) == len(some)
