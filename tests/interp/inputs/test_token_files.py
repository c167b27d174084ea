import json

import numpy as np
import pandas as pd
import pytest
import torch

import mixlens as ml

ROWS = [[5, 1, 12], [0, 3, 3], [7, 7, 2]]


def lists(values):
    return [np.asarray(row).tolist() for row in values]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda path: np.save(path, np.array(ROWS, dtype=np.uint8))),
        ("floats.npy", lambda path: np.save(path, np.array(ROWS, dtype=float))),
        ("a.npz", lambda path: np.savez(path, tokens=ROWS, labels=[1, 0, 1])),
        ("a.pt", lambda path: torch.save(torch.tensor(ROWS), path)),
        ("rows.pt", lambda path: torch.save({"input_ids": list(torch.tensor(ROWS))}, path)),
        ("a.json", lambda path: path.write_text(json.dumps(ROWS), encoding="utf-16")),
        (
            "a.jsonl",
            lambda path: pd.DataFrame({"tokens": ROWS}).to_json(path, orient="records", lines=True),
        ),
        ("numpy.txt", lambda path: np.savetxt(path, ROWS, header="prompts")),
        ("pandas.csv", lambda path: pd.DataFrame(ROWS).to_csv(path)),
        ("cells.csv", lambda path: pd.DataFrame({"tokens": ROWS, "label": 1}).to_csv(path)),
        (
            "german.csv",
            lambda path: pd.DataFrame(ROWS, dtype=float).to_csv(path, sep=";", decimal=","),
        ),
        (
            "excel.csv",
            lambda path: path.write_bytes(
                b'\xef\xbb\xbfa,b,c\r\n5,1,12,\r\n"0",3,3\r\n,,\r\n7, 7, 2'
            ),
        ),
        (
            "a.tsv",
            lambda path: path.write_text("5\t1\t12\n0\t3\t3\n\n7\t7\t2\n", encoding="utf-16"),
        ),
        ("lists.txt", lambda path: path.write_text("\n".join(map(str, ROWS)))),
    ],
)
def test_ordinary_files_read_alike(tmp_path, name, save):
    save(tmp_path / name)
    found = lists(ml.read_tokens(tmp_path / name))
    assert found == ROWS
    assert type(found[0][0]) is int


def test_ragged_rows_labels_masks_and_text(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("4,5,6\n4,,\n")
    assert ml.read_tokens(path) == [[4, 5, 6], [4]]
    path.write_text("id,label,remark\n1,True,checked\n2,False,odd\n")
    assert ml.read_tokens(path, kind="labels") == [[1], [0]]
    path.write_text("One, two\r\n# three\r\n")
    assert ml.read_tokens(path) == ["One, two", "# three"]
    padded = {"input_ids": [[0, 4], [5, 6]], "attention_mask": [[0, 1], [1, 1]]}
    (tmp_path / "a.json").write_text(json.dumps(padded))
    assert lists(ml.read_tokens(tmp_path / "a.json")) == [[4], [5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n5,1,12\n", "delete it if it is a header"),
        ("5,1,12\n0,,3\n", "line 2.*an empty cell"),
        ("5,1,12\nTotal,4,5\n", "line 2.*Total"),
        ("#DIV/0!,1,12\n0,3,3\n", "line 1.*DIV"),
        ("tokens\nabout 5\n3\n", "line 2.*about"),
        ("n/a\n3\n", "line 1.*n/a"),
        ("", "holds no tokens"),
        ("id,text\n1,Hello\n", "one on each line"),
        ("5,x,12\n0,3,3\n", "line 1.*'x'"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ml.MixlensError, match=message):
        ml.read_tokens(tmp_path / "a.csv")


def test_no_file_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Payload(), tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([Payload()]))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(ml.MixlensError):
            ml.read_tokens(tmp_path / name)
    assert not (tmp_path / "ran").exists()
