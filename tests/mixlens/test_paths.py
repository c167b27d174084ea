import pytest

from mixlens.files import without_folders


def test_folders_with_spaces(tmp_path):
    run = tmp_path / "Jane Doe" / "my run"
    run.mkdir(parents=True)
    text = f"{run / '2.pt'}: can't read '{run / 'gone/a.json'}' in {run}, and/or 1 / 2"
    assert without_folders(text) == "2.pt: can't read 'a.json' in my run, and/or 1 / 2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\Users\jane\2.pt is empty", "2.pt is empty"),
        ("no model (/absent/jane/base): move it", "no model (base): move it"),
        ("hf://lab/pythia@step2, https://hub.example/a and runs/2.pt", None),
    ],
)
def test_paths_that_are_not_on_this_disk(text, expected):
    assert without_folders(text) == (expected or text)
