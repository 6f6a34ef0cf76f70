import csv
import json

import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.sentences import decompose
from manifold_sae.sentences.tables import read_table, to_numbers

EDGE_CASE_TEXTS = ['two\nlines, "quoted"; and more', "NA", "007", "née <b>bold</b>", "a\u2028b"]


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("t.csv", {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}),
        ("t.CSV", {"quoting": csv.QUOTE_ALL, "encoding": "utf-8-sig"}),
        ("t.tsv", {"sep": "\t"}),
    ],
)
def test_decompose_is_independent_of_csv_dialect(checkpoint, x, table, tmp_path, name, style):
    table.loc[:4, "text"] = EDGE_CASE_TEXTS
    expected = decompose(checkpoint, x, table)
    table_with_blanks = table.reindex([*range(30), -1, *range(30, 60), -1]).assign(**{"": ""})
    table_with_blanks.rename(columns={"text": " Sentence"}).to_csv(
        tmp_path / name, index=False, **style
    )
    with (tmp_path / name).open("a") as file:
        file.write("\n\n")
    result = decompose(checkpoint, x, tmp_path / name)
    assert result.rows["text"].tolist() == table["text"].tolist()
    assert result.summary == expected.summary
    assert result.measures["pearson(cosine, chrf)"] is not None


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.txt", '\ufeff"a, b\r\n\r\nc\u2028d\n', ['"a, b', "c\u2028d"]),
        ("t.csv", '\n\ntext\nyes, it is; so\n"b\nc"\n', ["yes, it is; so", "b\nc"]),
        ("t.csv", "\ufeffsep=;\r\nid;text\r\n1;a, b\r\n", ["a, b"]),
        ("t.jsonl", '\ufeff{"text": "a"}\n\n{"text": "b", "n": [1]}', ["a", "b"]),
    ],
)
def test_read_table_parses_text_csv_and_jsonl(tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    assert read_table(tmp_path / name)["text"].tolist() == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text\nné".encode("cp1252"), "not UTF-8"),
        ("t.csv", "text\na".encode("utf-16-le"), "UTF-16"),
        ("t.csv", b"id,text\n1,a, b\n", "Expected 2 fields in line 2"),
        ("t.csv", b'id,text\n1,"a\n2,b\n', "truncated, or has a stray quote in the row at line 2"),
        ("t.csv", b"text,text\na,b\n", "two columns named 'text'"),
        ("t.csv", b"id;text\n;\n", "has no rows"),
        ("t.csv", b"", "not a table"),
        ("t.jsonl", b"", "has no rows"),
        ("t.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is truncated"),
        ("t.jsonl", b'{"text": "\\ud800"}', "line 1 holds half of a surrogate pair"),
        ("t.jsonl", b"[1]", "should be an object"),
        ("t.xlsx", b"PK", r"must be in a \.txt, \.csv"),
    ],
)
def test_read_table_rejects_malformed_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ms.UserError, match=message):
        read_table(tmp_path / name)


def test_to_numbers_parses_numbers_booleans_and_missing_values():
    cells = pd.Series([" TRUE", "no", "-1.5e1", "", "N/A", None, True, 3, "inf"])
    assert to_numbers(cells).fillna(9).tolist() == [1, 0, -15, 9, 9, 9, 1, 3, 9]
    with pytest.raises(ValueError, match="'maybe' is not a number"):
        to_numbers(pd.Series(["yes", "maybe"]))


def test_csv_output_escapes_spreadsheet_formulas(checkpoint, x, table, tmp_path):
    formulas = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =1", "\t=1"]
    table.loc[:10, "text"] = formulas + EDGE_CASE_TEXTS
    table = table.assign(**{"=score": "-0.5", "cosine": "mine", "row": "007"})
    decompose(checkpoint, x, table, out=tmp_path / "out")
    with (tmp_path / "out/rows.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows[:11]] == [
        f"'{formula}" for formula in formulas
    ] + EDGE_CASE_TEXTS
    assert [rows[1][key] for key in ("row", "table_row", "table_cosine", "'=score")] == [
        "1",
        "007",
        "mine",
        "-0.5",
    ]
    assert json.loads((tmp_path / "out/views.json").read_text())["texts"]["0"] == "=1+1"
