"""Only what mixlens wrote, and nobody changed, is replaced or removed."""

import itertools
import json

import pytest

import mixlens as ml
from mixlens import files, written
from mixlens.written import OutputFolder

OLD = {"a.nc": b"mixlens 1", "a.csv": b"1", "gone.png": b"1"}
NEW = {"a.nc": b"mixlens 2", "a.csv": b"2", "new.png": b"2"}


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_group_replaces_its_own_files_alone(tmp_path):
    OutputFolder(tmp_path).write("a", OLD | {"retouched.png": b"1"})
    mine = {"retouched.png": b"mine", "copy.png": OLD["gone.png"]}
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)
    OutputFolder(tmp_path).write("a", NEW)
    assert visible(tmp_path) == NEW | mine
    assert not (tmp_path / "earlier").exists()


@pytest.mark.parametrize(
    ("name", "cause"), [("a.csv", "has changed since"), ("new.png", "wasn't written by mixlens")]
)
def test_a_file_in_the_way_is_refused_before_any_is_touched(tmp_path, name, cause):
    OutputFolder(tmp_path).write("a", OLD)
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(ml.MixlensError, match=f"{name} {cause}.*--overwrite"):
        OutputFolder(tmp_path).write("a", NEW)
    assert visible(tmp_path) == OLD | {name: b"mine"}
    OutputFolder(tmp_path, overwrite=True).write("a", NEW)
    assert visible(tmp_path) == NEW


def test_without_a_record_what_is_replaced_is_kept(tmp_path):
    for name, data in OLD.items():
        (tmp_path / name).write_bytes(data)
    OutputFolder(tmp_path).write("a", NEW)
    assert visible(tmp_path) == OLD | NEW
    assert visible(tmp_path / "earlier/1") == {name: OLD[name] for name in ("a.nc", "a.csv")}
    (tmp_path / "b.nc").write_bytes(b"someone's own data")
    with pytest.raises(ml.MixlensError, match=r"b\.nc wasn't written"):
        OutputFolder(tmp_path).write("b", {"b.nc": b"mixlens"})


@pytest.mark.parametrize("recorded", [True, False])
def test_a_kill_before_any_write_leaves_a_folder_that_continues(tmp_path, monkeypatch, recorded):
    write_bytes = files.write_bytes
    for survived in itertools.count():
        folder, writes = tmp_path / str(survived), itertools.count()
        OutputFolder(folder).write("a", OLD)
        if not recorded:
            (folder / ".written/a.json").unlink()

        def killing(path, data, writes=writes, survived=survived):
            if next(writes) == survived:
                raise KeyboardInterrupt
            write_bytes(path, data)

        with monkeypatch.context() as patch:
            for module in (files, written):
                patch.setattr(module, "write_bytes", killing)
            try:
                OutputFolder(folder).write("a", NEW, keep_earlier=True)
                break
            except KeyboardInterrupt:
                pass
        OutputFolder(folder).write("a", NEW, keep_earlier=True)
        assert NEW.items() <= visible(folder).items()
        kept = [visible(each) for each in folder.glob("earlier/*")]
        assert any({"a.nc": OLD["a.nc"], "a.csv": b"1"}.items() <= each.items() for each in kept)
    assert survived > len(NEW) + 2


def test_a_record_removes_nothing_outside_its_folder(tmp_path):
    OutputFolder(out := tmp_path / "out").write("a", OLD)
    (tmp_path / "mine").write_bytes(OLD["a.csv"])
    digests = json.loads((out / ".written/a.json").read_text())
    outside = dict.fromkeys(["../mine", str(tmp_path / "mine")], digests["a.csv"])
    (out / ".written/a.json").write_text(json.dumps(digests | outside))
    OutputFolder(out).write("a", NEW)
    assert (tmp_path / "mine").exists()
