"""Number formats and quotation marks are parsed correctly, or rejected as ambiguous."""

import pytest

import manifold_sae as ms
from manifold_sae.language.texts import DocumentReader
from manifold_sae.sentences.tables import read_table, to_numbers


def write_table(directory, name, content):
    (directory / name).write_text(content, "utf-8")
    return directory / name


@pytest.mark.pitfall("thousands separator")
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n1.250;0,5\n7;2\n", [[1250, 0.5], [7, 2]]),
        ("a;b\n1.250;1\n0,5;2\n", [[1250, 1], [0.5, 2]]),
        ("a\tb\n1.250\t0,5\n", [[1250, 0.5]]),
        ("a;b\n1.250;0.5\n", [[1.25, 0.5]]),
        ("a;b\n1,250;0.5\n", [[1250, 0.5]]),
        ("a;b\n1,250;1\n", [[1.25, 1]]),
        ("a;b\n1.250;1.250.000\n", [[1250, 1_250_000]]),
        ("a;b\n1.250,5;1\u202f250,5\n", [[1250.5, 1250.5]]),
        ("a;b\n1'250.5;0.125\n", [[1250.5, 0.125]]),
        ('a,b\n1.250,"1,250.5"\n', [[1.25, 1250.5]]),
        ("a\tb\n1.250\t2\n", [[1.25, 2]]),
    ],
)
def test_decimal_mark_is_inferred_from_the_whole_file(tmp_path, content, expected):
    table = read_table(write_table(tmp_path, "t.csv", content))
    assert table.apply(to_numbers).to_numpy().tolist() == expected


@pytest.mark.pitfall("thousands separator")
@pytest.mark.parametrize("content", ["a;b\n1.250;7\n", "a;b;c\n1.250;0,5;0.5\n"])
def test_ambiguous_decimal_mark_is_rejected(tmp_path, content):
    with pytest.raises(ms.UserError, match=r"'1\.250' in column 'a' is ambiguous"):
        read_table(write_table(tmp_path, "t.csv", content))


@pytest.mark.pitfall("Unicode minus")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "a,b\n−0.5,1\n2e−1,1\nn/a,1\n"),
        ("t.csv", "a;b\n−0,5;1\n2e−1;1\n#N/A;1\n"),
        ("t.jsonl", '{"a": "–0.5"}\n{"a": 0.2}\n{"a": null, "b": 1}\n'),
    ],
)
def test_typographic_minus_sign_is_numeric(tmp_path, name, content):
    table = read_table(write_table(tmp_path, name, content))
    assert to_numbers(table["a"]).fillna(9).tolist() == [-0.5, 0.2, 9]


def test_sentences_that_are_numbers_stay_unchanged(tmp_path):
    path = write_table(tmp_path, "t.csv", "Text;n\n1.250;０．５\n1 000 000;#DIV/0!\n")
    table = read_table(path)
    assert table["Text"].tolist() == ["1.250", "1 000 000"]
    assert to_numbers(table["n"]).fillna(9).tolist() == [0.5, 9]


def read_texts(path):
    texts = read_table(path)["text"].tolist()
    assert list(DocumentReader(path, "text")) == texts
    return texts


@pytest.mark.pitfall("TSV quotation")
@pytest.mark.parametrize("row_format", ["{0}\t{1}\n", "{1}\t{0}\n", "{0}\t{1}\t{0}\n"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Then", '"We go', "now", 'she said."'],
        ['"We go', "now", "and never close"],
        ['"Yes."', 'He said "no".'],
    ],
)
def test_plain_tsv_keeps_its_rows_and_quotation_marks(tmp_path, row_format, texts):
    header = row_format.format("id", "text").replace("id", "index", 1)
    rows = "".join(row_format.format(*row) for row in enumerate(texts))
    assert read_texts(write_table(tmp_path, "t.tsv", header + rows)) == texts


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id\ttext\n1\t"a\nb"\n2\t"c"\n', ["a\nb", "c"]),
        ('id\ttext\n1\t"a\nb\n\tc"\n2\t"""d"""\n', ["a\nb\n\tc", '"d"']),
        ('text\n"a\nb"\n"c ""d"""\n', ["a\nb", 'c "d"']),
        ('text\n"a\nb"\nc "d"\n', ['"a', 'b"', 'c "d"']),
    ],
)
def test_tsv_quoting_is_inferred_from_the_whole_file(tmp_path, content, expected):
    assert read_texts(write_table(tmp_path, "t.tsv", content)) == expected


@pytest.mark.pitfall("TSV quotation")
@pytest.mark.parametrize(
    "content",
    ['text\n"a\nb\nc"\nd\n', 'text\tn\n"a\t1\nb\nc"\t3\n', 'id\ttext\n1\t"a\n2\tb"\n3\t"c\nd"\n'],
)
def test_ambiguous_tsv_quoting_is_rejected(tmp_path, content):
    with pytest.raises(ms.UserError, match="ambiguous: the quotation mark in line 2"):
        read_table(write_table(tmp_path, "t.tsv", content))
