"""`collect` and `embed` read the same sentences from every supported text and table format."""

import csv
import gzip
import io
import json

import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.language.texts import DocumentReader
from manifold_sae.sentences.tables import add_text_column, read_table, to_numbers

TEXTS = ['"Yes," she said; no', "née | NA", "007", "text"]


def format_table(separator=",", header=("id", "text"), **style):
    out = io.StringIO()
    rows = [header, *enumerate(TEXTS[:2]), ("", ""), (), *enumerate(TEXTS[2:], 2)]
    csv.writer(out, delimiter=separator, lineterminator="\n", **style).writerows(rows)
    return out.getvalue()


def format_records(key="text"):
    return "\n\n".join(json.dumps({"id": n, key: text}) for n, text in enumerate(TEXTS))


FILES = {
    "plain.txt": "\n \n".join(TEXTS),
    "My Notes.TXT": "\n".join(TEXTS) + "\n\n",
    "records.jsonl": format_records(),
    "capitals.JSON": format_records("TEXT"),
    "commas.csv": format_table(),
    "quoted.csv": format_table(quoting=csv.QUOTE_ALL),
    "semicolons.CSV": "sep=;\n" + format_table(";"),
    "bars.csv": format_table("|"),
    "excel.tsv": format_table("\t"),
    "unquoted.tsv": format_table("\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "capitals.csv": format_table(header=("", " Text ")),
    "title.csv": "\nMy sentences\n\n" + format_table(),
    "padded titles.csv": "Survey, May;\nfirst wave;\n;\n" + format_table(";"),
    "broken header.csv": format_table(header=("row\nnumber", "text")),
    "trailing separators.csv": format_table().replace("\n", ",,\n"),
}


def read_for_collect(path, column=None):
    return list(DocumentReader(path, column or "text"))


def read_for_embed(path, column=None):
    return add_text_column(read_table(path, column), column, str(path))["text"].tolist()


@pytest.fixture(params=[read_for_collect, read_for_embed])
def reader(request):
    return request.param


@pytest.mark.parametrize("name", FILES)
def test_all_formats_and_line_endings_give_same_texts(reader, tmp_path, name):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")):
        (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
        assert reader(tmp_path / name) == TEXTS


def test_column_name_is_case_insensitive_below_title_line(reader, tmp_path):
    (tmp_path / "t.csv").write_text("Title\n" + format_table(header=("id", "Body")), "utf-8")
    assert reader(tmp_path / "t.csv", "BODY") == TEXTS
    with pytest.raises(ms.UserError, match=r"t\.csv: unknown column 'bodies'; did you mean 'Body'"):
        reader(tmp_path / "t.csv", "bodies")


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("t.csv", "Scores\n\nchrf,bleu\n1,2\n", {"chrf": ["1"], "bleu": ["2"]}),
        ("t.csv", ",kind\n0,text\n", {"column_1": ["0"], "kind": ["text"]}),
        ("t.csv", "chrf\n0,5\n0,7\n", {"chrf": ["0,5", "0,7"]}),
        ("t.txt", "id\tSentence\n1\ta\n", {"id": ["1"], "Sentence": ["a"]}),
        ("t.csv", "text,a,b\nx;y\nz;w\n", {"text": ["x;y", "z;w"], "a": ["", ""], "b": ["", ""]}),
        ("t.csv", "text,n\na\nb,1\n", {"text": ["a", "b"], "n": ["", "1"]}),
    ],
)
def test_header_is_distinguished_from_titles_and_data_rows(tmp_path, name, content, columns):
    (tmp_path / name).write_text(content)
    assert read_table(tmp_path / name).to_dict("list") == columns


def test_tsv_comma_is_decimal_unless_valid_as_thousands_separator(tmp_path):
    (tmp_path / "t.tsv").write_text("half\tcount\n0,5\t1,250\n1,250\t7\n")
    parsed = read_table(tmp_path / "t.tsv")
    assert to_numbers(parsed["half"]).tolist() == [0.5, 1.25]
    assert parsed["count"].tolist() == ["1,250", "7"]


@pytest.mark.parametrize("name", ["plain.txt", "records.jsonl", "commas.csv"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_encoding_is_reported(reader, tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name].replace("\\u00e9", "é"), encoding)
    with pytest.raises(ms.UserError, match=f"{name} .*save it as UTF-8"):
        reader(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", "café".encode()[:-1], "is truncated"),
        ("t.jsonl", format_records().encode()[:-3], "line 7 is truncated"),
        ("t.csv", b'id,text\n1,a\n2,"b, c', "is truncated"),
        ("t.tsv", b'id\ttext\n1\ta\n2\t"b\nc', "is truncated"),
        ("t.csv", b"text,chrf\na,1\nb", "is truncated"),
        ("t.csv", b'id,text\n1,"a\n2,b\n3,"c" d\n', "stray quote in the row at line 2"),
        ("t.csv", b"id,text\n1,a, b\n", "put quotes around a cell that holds ','"),
        ("t.csv", b"\r\n;;\r\n", "it is empty"),
        ("t.json", b'[\n  {"text": "a"}\n]', "each line should be an object"),
        ("t.xlsx", b"PK\3\4\0", r"\.csv"),
    ],
)
def test_malformed_file_reports_cause(reader, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ms.UserError, match=message):
        reader(tmp_path / name)


@pytest.mark.parametrize("name", ["Part [1].parquet", "t.csv.gz"])
def test_compressed_file_is_read_and_truncation_is_reported(tmp_path, name):
    path = tmp_path / name
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(format_table().encode()))
    else:
        pd.DataFrame({"Text": [*TEXTS, None]}).to_parquet(path)
    assert read_for_collect(path) == TEXTS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ms.UserError, match="is truncated"):
        read_for_collect(path)


def test_directory_prefers_text_files_to_tables(tmp_path):
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "data.csv").write_text(format_table(), "utf-8")
    assert read_for_collect(tmp_path) == TEXTS
    (tmp_path / "story.txt").write_text("Once")
    assert read_for_collect(tmp_path) == ["About", "Once"]


def test_in_memory_tables_give_same_texts():
    frame = pd.DataFrame({"id": range(5), "Text": [*TEXTS, None]})
    rows = [{"text": text} for text in TEXTS]
    for loaded in (frame, frame["Text"].dropna(), rows, {"train": rows, "test": []}):
        assert read_for_collect(loaded) == TEXTS


def test_long_document_is_split_into_chunks(tmp_path):
    text = "word " * 2**20
    (tmp_path / "t.txt").write_text(text)
    for chunks in (read_for_collect(tmp_path / "t.txt"), read_for_collect([text])):
        assert "".join(chunks) == text
        assert max(map(len, chunks)) <= 2**22
