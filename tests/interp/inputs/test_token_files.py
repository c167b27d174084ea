import contextlib
import csv
import datetime
import json
import time

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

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
        ("a.json", lambda path: path.write_text(json.dumps(ROWS), encoding="utf-8-sig")),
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
                b'\xef\xbb\xbft0,t1,t2,\r\n5,1,12,\r\n"0",3,3\r\n,,\r\n7, 7, 2'
            ),
        ),
        (
            "a.tsv",
            lambda path: path.write_text("5\t1\t12\n0\t3\t3\n\n7\t7\t2\n"),
        ),
        ("double.pt", lambda path: torch.save(torch.tensor(ROWS).double(), path)),
        ("half.pt", lambda path: torch.save(torch.tensor(ROWS).bfloat16(), path)),
        ("printed.txt", lambda path: path.write_text(str(np.array(ROWS)))),
        ("lists.parquet", lambda path: pd.DataFrame({"tokens": ROWS, "y": 1}).to_parquet(path)),
        ("wide.parquet", lambda path: pd.DataFrame(ROWS).add_prefix("t").to_parquet(path)),
        ("wide.xlsx", lambda path: pd.DataFrame(ROWS).to_excel(path)),
        ("bare.xlsx", lambda path: pd.DataFrame(ROWS).to_excel(path, header=False, index=False)),
        ("split.json", lambda path: pd.DataFrame(ROWS).to_json(path, orient="split")),
        (
            "spaces.txt",
            lambda path: pd.DataFrame(ROWS).add_prefix("t").to_csv(path, sep=" ", index=False),
        ),
        ("lists.txt", lambda path: path.write_text("\n".join(map(str, ROWS)))),
    ],
)
def test_ordinary_files_read_alike(tmp_path, name, save):
    save(tmp_path / name)
    rows = lists(ml.read_tokens(tmp_path / name))
    assert rows == ROWS
    assert type(rows[0][0]) is int


def test_ragged_rows_labels_masks_and_text(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("4,5,6\n4,,\n")
    assert ml.read_tokens(path) == [[4, 5, 6], [4]]
    path.write_text("id,label,remark\n1,True,checked\n2,False,odd\n")
    assert ml.read_tokens(path, kind="labels") == [[1], [0]]
    assert read(tmp_path, "a.txt", "One, two\r\n# three\r\n") == ["One, two", "# three"]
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
        ("0\n[5, 1]\n[2, 3]\n", "delete it if it is a header"),
        ("5;31.000\n2;3\n", "line 1.*two ways"),
        ("tokens\nabout 5\n3\n", "line 2.*about"),
        ("n/a\n3\n", "line 1.*n/a"),
        ("", "holds no tokens"),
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


def read(folder, name, text, **options):
    (folder / name).write_text(text, encoding="utf-8")
    return ml.read_tokens(folder / name, **options)


TWO = [[5, 1, 2], [4, 4, 0]]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "prompt_id,t0,t1,t2\n0,5,1,2\n1,4,4,0\n", TWO),
        ("a.csv", "t0,t1,t2,note\n5,1,2,odd\n4,4,0,even\n", TWO),
        ("r.csv", '"","V1","V2","V3"\n"1",5,1,2\n"2",4,4,0\n', TWO),
        ("numpy.csv", "# id,t0,t1,t2\n7,5,1,2\n3,4,4,0\n", TWO),
        ("a.csv", "# made by hand\n5,1,2\n# second\n4,4,0\n", TWO),
        ("a.txt", "# no padding here\n5 1 2\n4 4 0\n", TWO),
        ("a.csv", '"tokens"\n1,7\n2,4\n', [[1, 7], [2, 4]]),
        ("a.csv", "tokens,,\n5,1,2\n4,4,0\n", TWO),
        ("a.csv", "tokens\n0,1,2\n1,4,0\n", [[0, 1, 2], [1, 4, 0]]),
        ("a.txt", "[0, 1, 2]\n[1, 4, 0]\n", [[0, 1, 2], [1, 4, 0]]),
        ("a.csv", 'text,tokens\nhi,"[5, 1, 2]"\n# Title,"[4, 4, 0]"\n', TWO),
        ("a.csv", 'Input IDs\n"tensor([5, 1, 2])"\n"[np.int64(4), np.int64(4), 0]"\n', TWO),
        (
            "a.csv",
            'input_ids,attention_mask\n"[0, 5]","[0, 1]"\n"[4, 0]","[1, 1]"\n',
            [[5], [4, 0]],
        ),
        (
            "a.csv",
            'prompt,answer\n"Oh, it is", so\n"Two\n\nlines", x\n',
            ["Oh, it is", "Two\n\nlines"],
        ),
        ("a.csv", "id,text\n1,Hello\n2,42\n", ["Hello", "42"]),
        ("a.txt", "Read this, text, or note, answer\nThe cat\n", None),
        ("a.txt", "The answer is\nThe prompt is 3\n", None),
        ("a.txt", "right\nleft\n", None),
        ("a.txt", "No way\nI said so\n", None),
        ("a.txt", '[INST] Hi [/INST]\n"Go," she said\n', None),
        ("a.json", '["1, 2, 3,", "12"]', ["1, 2, 3,", "12"]),
        ("a.json", '{"tokens": [5, 1, 2]}\n{"tokens": [4, 4, 0]}', TWO),
    ],
)
def test_each_column_has_one_meaning(tmp_path, name, text, expected):
    assert read(tmp_path, name, text) == (expected or text.splitlines())


@pytest.mark.parametrize(
    ("name", "text", "kind", "message"),
    [
        ("a.csv", "0,1\n3,1\n1,1\n", "tokens", "line 1.*header"),
        ("a.csv", "0,5,1\n1,3,3\n2,7,7\n", "tokens", "row numbers"),
        ("a.csv", "x0,x1,y\n5,1,0\n3,3,1\n", "tokens", "--column"),
        ("a.csv", "prompt,text\nA b,C d\n", "tokens", "prompt, text.*--column"),
        ("a.csv", "question,reply\nWho is,me\n", "tokens", "--column"),
        ("a.csv", 'clean,corrupted\n"1, 2, 3","4, 2, 3"\n', "tokens", "text or token ids"),
        ("a.csv", "stimulus\nThe cat sat\n", "tokens", "stimulus"),
        ("a.csv", "prompt,answer\nWell, the sky is, blue\n", "tokens", "line 2, saw 3"),
        ("a.csv", 'prompt,answer\n"Well, blue\nThe cat, mat\n', "tokens", "stray quote"),
        ("a.csv", "prompt,answer\nA b, c\n, d\n", "tokens", "line 3.*no text"),
        ("a.csv", "tokens\n[1 2 ... 8 9]\n", "tokens", "cut short"),
        ("a.csv", 'input_ids,attention_mask\n"[1, 2, 3]","[1, 0]"\n', "tokens", "line 2.*2 values"),
        ("a.txt", "It ended in\n1, 2, 3,\n", "tokens", "text on line 1.*numbers on line 2"),
        ("a.csv", "It ended in\n1, 2, 3,\n", "tokens", "line 1.*names no column"),
        ("a.csv", "The sky is\nGrass is\n", "tokens", "put a header such as 'prompt'"),
        ("a.txt", "question\treply\nWho is\tme\n", "tokens", "names no column"),
        ("a.txt", "My export\n\nprompt\tanswer\nA b\t c\n", "tokens", "line 3.*header"),
        ("a.csv", "My export,,\n,,\nt0,t1,t2\n5,1,2\n", "tokens", "line 3.*header"),
        ("a.csv", "prompt,answer\nA b, c\nprompt,answer\n", "tokens", "line 3.*header"),
        ("a.csv", "Prompt,,Answer\nclean,corrupted,right\nA,B,c\n", "tokens", "line 2.*header"),
        ("a.csv", "prompt,Prompt\nA b,C d\n", "tokens", "two columns called prompt"),
        ("a.csv", "prompt,answer\n#NAME?, c\n", "tokens", "line 2.*spreadsheet"),
        ("a.csv", "prompt, answer\nA b,  c\n", "answers", "spaces after"),
        ("a.csv", 'prompt,note\n"A\nb",x\n,y\n', "tokens", "line 4.*no text"),
        ("a.csv", 'prompt,note\nA,x\n"Go," she said,y\nB,z', "tokens", "quote on line 3"),
        ("r.txt", '"V1" "V2"\n"1" 5 1\n"2" 4 4\n', "tokens", "more cells than headings"),
        ("a.txt", "t0 t1 t2 label\n5 1 0\n", "tokens", "line 2.*lacks a value"),
        ("a.txt", "[[5, 1], [2, 3]]", "tokens", "line 1"),
        ("a.txt", "west\nsouth\n", "groups", "names no column of groups"),
        ("a.txt", "It ended in\n1 2 3\n", "tokens", "text on line 1.*numbers on line 2"),
        ("a.txt", "1 2 3\nIt ended in\n", "tokens", "line 2.*It"),
        ("a.csv", "text,label\na,1.0\nb,\nc,2.0\n", "labels", "line 3.*empty cell"),
        ("a.csv", 'label\n1.0\n""\n2.0\n', "labels", "line 3.*empty cell"),
        ("a.csv", 'label\n"2,000"\n12\n', "labels", "line 2.*2,000"),
        ("a.csv", "label\n2,000\n12\n", "labels", "line 2.*2,000"),
        ("a.csv", "id;label\n0;2.000\n1;12\n", "labels", "line 2.*2.000"),
        ("a.csv", "id,label\n0,2 000\n1,12\n", "labels", "line 2.*2 000"),
        ("a.csv", "id,label\n0,2\nTotal,2\n", "labels", "line 3.*Total"),
        ("a.json", '{"correct_idx": []}', "labels", "empty"),
        ("a.jsonl", '{"label": 1}\n{"text": "a"}\n', "labels", "line 2.*empty"),
        ("a.csv", "prompt,answer\nA b, c\nD e, f\n", "answers", "add a column wrong_answer"),
        ("a.csv", "prompt,answer,wrong\n1 + 1 =,2,3\n", "answers", "text or token ids"),
    ],
)
def test_a_file_with_two_readings_or_none_is_refused(tmp_path, name, text, kind, message):
    with pytest.raises(ml.MixlensError, match=message):
        read(tmp_path, name, text, kind=kind)


def test_labels_beside_text_with_other_separators(tmp_path):
    text = "id,text,label\n0,a,1\n1,b; c,0\n2,d|e\tf,3\n"
    assert read(tmp_path, "a.csv", text, kind="labels") == [[1], [0], [3]]


def test_arrays_that_pandas_wraps_over_lines(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 1000, (3, 96))
    pd.DataFrame({"tokens": list(tokens)}).to_csv(tmp_path / "a.csv", index=False)
    assert len((tmp_path / "a.csv").read_text().splitlines()) > 4
    assert ml.read_tokens(tmp_path / "a.csv") == tokens.tolist()


@pytest.mark.parametrize("layout", ["csv", "columns", "records", "index", "split", "table"])
def test_padding_leaves_tokens_and_labels_alike(tmp_path, layout):
    frame = pd.DataFrame({"input_ids": [[3, 1, 0], [0, 2, 3]], "labels": [[3, 1, -100], [0, 2, 3]]})
    frame["attention_mask"] = [[1, 1, 0], [0, 1, 1]]
    path = tmp_path / ("a.csv" if layout == "csv" else "a.json")
    frame.to_csv(path) if layout == "csv" else frame.to_json(path, orient=layout)
    assert ml.read_tokens(path) == ml.read_tokens(path, kind="labels") == [[3, 1], [2, 3]]


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_one_file_holds_prompts_partners_and_answers(tmp_path, name):
    columns = {"clean": ["A, b", "C d"], "corrupt": ["E, f", "G h"], "hard": ["I j", "K l"]}
    columns |= {"wrong_answers": [[" x", " y"], [" z"]], "answers": [[" u"], [" 45"]]}
    frame, path = pd.DataFrame(columns), tmp_path / name
    records = {"seq_labels": ["a"], "prompts": frame.to_dict("records")}
    frame.to_csv(path) if name == "a.csv" else path.write_text(json.dumps(records))
    assert ml.read_tokens(path) == columns["clean"]
    assert ml.read_tokens(path, kind="reference") == columns["corrupt"]
    assert ml.read_tokens(path, kind="reference", column="hard") == columns["hard"]
    assert ml.read_tokens(path, kind="answers") == [[" u", [" x", " y"]], [" 45", " z"]]
    swapped = ml.read_tokens(path, kind="answers", column=("wrong_answers", "answers"))
    assert swapped == [[[" x", " y"], " u"], [" z", " 45"]]
    with pytest.raises(ml.MixlensError, match="did you mean hard"):
        ml.read_tokens(path, column="hards")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "clean,incorrect_idx,correct_idx\nA b,2,7\nC d,4,3\n", [[7, 2], [3, 4]]),
        ("a.txt", "7 2\n3 4\n", [[7, 2], [3, 4]]),
        ("a.json", '{"tokens": [[1], [2]], "answers": [[7, 2], [3, 4]]}', [[7, 2], [3, 4]]),
        ("a.json", '{"tokens": [[1], [2], [3]], "answers": [7, 2]}', [7, 2]),
        ("a.json", '{"answer": " a", "wrong_answer": " b"}', [[" a", " b"]]),
        ("a.json", '[" a", " b"]', [" a", " b"]),
    ],
)
def test_answers_are_right_then_wrong(tmp_path, name, text, expected):
    assert read(tmp_path, name, text, kind="answers") == expected


def save(frame, path):
    writers = {
        ".csv": frame.to_csv,
        ".xlsx": frame.to_excel,
        ".parquet": frame.to_parquet,
        ".json": frame.to_json,
    }
    writers[path.suffix](path)
    return path


TABLES = pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "a.json"])


@TABLES
def test_text_comes_back_as_it_was_typed(tmp_path, name):
    prompts, right = ["NA", "null", ' Café; "so",\n\nthen', "# 007"], [" a", "None", "nan", " 42"]
    frame = pd.DataFrame({"prompt": prompts, "answer": right, "wrong_answer": " b"})
    path = save(frame, tmp_path / name)
    assert ml.read_tokens(path) == prompts
    assert ml.read_tokens(path, kind="answers") == [[word, " b"] for word in right]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, name, separator):
    rows = ["Input IDs/Attention Mask/Label/", "5 1 0/1 1 0/1/", "4 4 0/1 1 1/0/", "///", "///", ""]
    text = "\r\n".join(rows).replace("/", separator)
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert ml.read_tokens(tmp_path / name) == [[5, 1], [4, 4, 0]]
    assert ml.read_tokens(tmp_path / name, kind="labels") == [[1], [0]]


def test_unicode_is_read_and_a_code_page_is_not_guessed(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "a.csv").write_text("prompt\nThe café is\n", encoding=encoding)
        assert ml.read_tokens(tmp_path / "a.csv") == ["The café is"]
    (tmp_path / "a.csv").write_text("prompt\nThe café is\n", encoding="cp1252")
    with pytest.raises(ml.MixlensError, match="CSV UTF-8"):
        ml.read_tokens(tmp_path / "a.csv")


@TABLES
@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ({"corrupted": ["A b", "C d"], "answer": " e", "group": ["west", "south"]}, "tokens"),
        ({"corrupted": ["A b", "C d"]}, "tokens"),
        ({"remark": ["checked", "odd"], "label": [1, 0]}, "tokens"),
        ({"corrupted_tokens": TWO, "score": [3, 4]}, "tokens"),
        ({"text": ["A b", "C d"], "group": [1, 2]}, "labels"),
        ({"tokens": TWO, "x0": [1, 2], "x1": [3, 4]}, "answers"),
    ],
)
def test_a_column_is_not_taken_for_lack_of_another(tmp_path, name, columns, kind):
    with pytest.raises(ml.MixlensError, match=r"needs a column called.*--column"):
        ml.read_tokens(save(pd.DataFrame(columns), tmp_path / name), kind=kind)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("prompts", "column", "harmless", "meaningful"),
    [
        (TWO, "mask", [[1, 1, 1]] * 2, [[1, 1, 0], [1, 1, 1]]),
        (TWO, "loss_mask", [[1, 1, 1]] * 2, [[0, 1, 1]] * 2),
        (TWO, "decoder_attention_mask", [[1]] * 2, [[1, 0]] * 2),
        (TWO, "clean_attention_mask", [[1, 1, 1]] * 2, [[1, 1, 0]] * 2),
        (TWO, "token_type_ids", [[0, 0, 0]] * 2, [[0, 0, 1]] * 2),
        (TWO, "position_ids", [[0, 1, 2]] * 2, [[0, 1, 0]] * 2),
        (TWO, "length", [3, 3], [3, 2]),
        (TWO, "prompt_length", [3, 3], [3, 2]),
        (TWO, "num_tokens", [3, 3], [3, 2]),
        (TWO, "end_position", [2, 2], [2, 1]),
        (TWO, "attentionmask", [[1, 1, 1]] * 2, [[1, 1, 0], [1, 1, 1]]),
        (TWO, "is_padding", [[0, 0, 0]] * 2, [[0, 0, 1], [0, 0, 0]]),
        (TWO, "weight", [1.0, 1.0], [0.5, 1.5]),
        (["Be kind. A b", "C d"], "system", ["Be kind.", ""], ["Be kind.", "Be rude."]),
    ],
)
def test_a_column_that_changes_the_prompts_is_never_dropped(
    tmp_path, name, prompts, column, harmless, meaningful
):
    frame = pd.DataFrame({"inputs": prompts, column: harmless})
    assert ml.read_tokens(save(frame, tmp_path / name)) == prompts
    frame[column] = meaningful
    with pytest.raises(ml.MixlensError, match=f"has a column {column}"):
        ml.read_tokens(save(frame, tmp_path / name), column="inputs")


def test_each_column_of_ids_has_its_own_mask(tmp_path):
    columns = {"clean_tokens": TWO, "corrupted_tokens": TWO, "labels": TWO}
    columns |= {
        "clean_attention_mask": [[0, 1, 1]] * 2,
        "corrupted_attention_mask": [[1, 1, 0]] * 2,
    }
    columns |= {"position_ids": [[1, 0, 1]] * 2}
    np.savez(path := tmp_path / "a.npz", **columns)
    assert (
        lists(ml.read_tokens(path))
        == lists(ml.read_tokens(path, kind="labels"))
        == [[1, 2], [4, 0]]
    )
    assert lists(ml.read_tokens(path, kind="reference")) == [[5, 1], [4, 4]]


def test_doubtful_workbooks_are_refused(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (["prompt"], ["Two\nlines"], [datetime.date(2024, 1, 2)]):
        book.active.append(row)
    second = book.create_sheet("Second")
    book.save(path)
    with pytest.raises(ml.MixlensError, match=r"row 3.*date"):
        ml.read_tokens(path)
    second["A1"] = "prompt"
    book.save(path)
    with pytest.raises(ml.MixlensError, match="Sheet, Second"):
        ml.read_tokens(path)


def test_a_small_file_of_very_many_cells_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["XFD5000"] = 1
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.csv").write_text("text" + "," * 10_000 + "note\n" + "a\n" * 10_000)
    (tmp_path / "a.json").write_text(json.dumps([{f"k{n}": 1} for n in range(10_000)]))
    for name in ("a.xlsx", "a.csv", "a.json"):
        with pytest.raises(ml.MixlensError, match="past the limit"):
            ml.read_tokens(tmp_path / name)


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.pt", "a.xlsx", "a.parquet"])
def test_a_truncated_file_gets_one_line(tmp_path, name):
    path = tmp_path / name
    if name == "a.pt":
        torch.save(torch.tensor(ROWS), path)
    elif name in ("a.npz", "a.npy"):
        (np.savez if name == "a.npz" else np.save)(path, ROWS)
    else:
        save(pd.DataFrame({"tokens": ROWS}), path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ml.MixlensError, match=r"^can't read .*save it again$"):
        ml.read_tokens(path)


def test_floats_that_may_have_been_rounded_are_refused(tmp_path):
    torch.save(torch.tensor([[3, 50257]]).bfloat16(), tmp_path / "a.pt")
    with pytest.raises(ml.MixlensError, match="rounded"):
        ml.read_tokens(tmp_path / "a.pt")


def test_an_old_torch_opens_pickles_only_on_trust(tmp_path, monkeypatch):
    torch.save(torch.tensor(ROWS), tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(ml.MixlensError, match="CVE-2026-24747"):
        ml.read_tokens(tmp_path / "a.pt")
    assert ml.read_tokens(tmp_path / "a.pt", trust=True).tolist() == ROWS


@pytest.mark.parametrize(
    "piece", ["1", "1,", "[", "[1]", " ", '"', "a,", "#\n", "1,000", ",\n", "a_", "tensor(["]
)
def test_long_runs_take_little_time(tmp_path, piece):
    start = time.process_time()
    for above in ("", "id,tokens\n0,", "a,b\n1,2\n"):
        (tmp_path / "a.csv").write_text(above + piece * 20_000 + "x\n1,2\n")
        with contextlib.suppress(ml.MixlensError):
            ml.read_tokens(tmp_path / "a.csv")
    assert time.process_time() - start < 5


def save_randomly(draw, path, name, values):
    """Write a column through pandas, numpy or the csv module, with random options."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    is_text, separator = isinstance(values[0], str), pick(",", ";", "\t", "|", " ")
    quoting = pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC)
    rows = [] if is_text else [np.atleast_1d(row).tolist() for row in values]
    writers = ["column", "json"] if is_text else ["column", "json", "wide", "csv", "numpy"]
    writer, suffix = pick(*writers), pick(".csv", ".txt", ".tsv")
    path = path.with_suffix(".json" if writer == "json" else suffix)
    style = {"sep": separator, "quoting": quoting, "index": pick(True, False)}
    style |= {
        "lineterminator": pick("\n", "\r\n"),
        "encoding": pick("utf-8", "utf-8-sig"),
    }
    if writer in ("column", "json"):
        form = pick(list, np.array, tuple) if isinstance(values[0], list) else lambda value: value
        frame = pd.DataFrame({name: [form(value) for value in values]})
        if pick(True, False):
            frame.insert(pick(0, 1), "note", pick("a, b; c", "# d", 'e "f"', "g\nh", 7))
        if writer == "column":
            frame.to_csv(path, **style)
        else:
            frame.to_json(path, orient=pick("columns", "records", "split", "index", "table"))
    elif writer == "wide" and (separator != " " or len({*map(len, rows)}) == 1):
        filled = [row + [None] * (max(map(len, rows)) - len(row)) for row in rows]
        frame = pd.DataFrame(filled, dtype=pick(float, "Int64")).add_prefix(pick("", "t"))
        # A lone heading 0 is also a label, and a lone row number 0 a token: see the docs.
        header = pick(True, False) and frame.columns.tolist() != ["0"]
        style["index"] &= header or len(rows) > 1
        frame.to_csv(
            path, header=header, decimal=pick(".", ",") if separator == ";" else ".", **style
        )
    elif writer == "numpy" and len({*map(len, rows)}) == 1:
        header = pick("", name, "made by a script")
        np.savetxt(path, rows, pick("%d", "%.18e", "%.3f", "%6d"), separator, header=header)
    else:
        with path.open("w", newline="") as file:
            out = csv.writer(file, delimiter=separator, quoting=quoting)
            out.writerows([[name]] * pick(0, 1) + rows)
    return path


IDS = st.integers(0, 3) | st.integers(0, 60_000)
# A prompt of spaces alone is a blank line, which is skipped.
TEXTS = st.text("ab1 ,;|\t\"'#[]\né", min_size=1, max_size=12).filter(str.strip)


def named_columns(names, cells):
    return st.tuples(st.sampled_from(names), st.lists(cells, min_size=1, max_size=5))


COLUMNS = (
    named_columns(["tokens", "input_ids"], st.lists(IDS, min_size=2, max_size=30))
    | named_columns(["tokens"], st.lists(IDS, min_size=3, max_size=3))
    | named_columns(["label"], IDS)
    | named_columns(["text", "prompt"], TEXTS)
)


@pytest.mark.slow
def test_random_files_come_back_equal_or_are_refused(tmp_path):
    outcomes = []

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(COLUMNS, st.data())
    def check(column, data):
        name, values = column
        path = save_randomly(data.draw, tmp_path / "a", name, values)
        try:
            result = ml.read_tokens(path, kind="labels" if name == "label" else "tokens")
        except ml.MixlensError:
            outcomes.append(False)
            return
        result = np.hstack(result).tolist() if name == "label" else result
        assert result == values, path.read_bytes()
        outcomes.append(True)

    check()
    assert np.mean(outcomes) > 0.6


@pytest.mark.parametrize("content", [{"correct_idx": ""}, [{"answer": [["1"], 1, 1]}]])
def test_answers_that_are_no_labels_are_refused(tmp_path, content):
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(ml.MixlensError):
        ml.read_tokens(tmp_path / "a.json", kind="labels")


def test_a_file_of_padding_alone_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"attention_mask": 0}')
    with pytest.raises(ml.MixlensError):
        ml.read_tokens(tmp_path / "a.jsonl")
