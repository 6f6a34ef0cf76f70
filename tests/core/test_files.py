import errno
import json

import pytest

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import (
    FORMAT_VERSION,
    lock_output_directory,
    read_document,
    write_atomically,
    write_document,
    write_text,
)


def test_failed_atomic_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "new directory" / "résultats.txt"
    write_text(path, "φ")
    with pytest.raises(OSError, match="full"), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError(errno.ENOSPC, "the disk is full")
    assert path.read_text("utf-8") == "φ"
    assert list(path.parent.iterdir()) == [path]


def test_concurrent_atomic_writes_do_not_interleave(tmp_path):
    path = tmp_path / "report [1].html"
    with (
        pytest.raises(UserError, match="another command is writing"),
        write_atomically(path) as temporary_path,
        temporary_path.open("w") as first,
    ):
        write_text(path, "second")
        first.write("the first one's longer page")
    assert path.read_text() == "second"
    assert list(tmp_path.iterdir()) == [path]


def test_read_document_accepts_bom_and_crlf(tmp_path):
    path = tmp_path / "a.json"
    write_document(path, "thing", {"size": [1, 2]})
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_document(path, "thing") == {"size": [1, 2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format": "manifold-sae/thing", "version": FORMAT_VERSION + 1}), "upgrade"),
        (json.dumps({"format": "manifold-sae/other", "version": 1}), "not a manifold-sae thing"),
        ('{"format": "manifold', "truncated"),
        ("[1]", "JSON object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["newer", "other", "truncated", "list", "deep"],
)
def test_read_document_reports_path_and_cause_of_invalid_file(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        read_document(tmp_path / "a.json", "thing")


def test_lock_rejects_other_identity_once_results_exist(tmp_path):
    with lock_output_directory(tmp_path, "job", {"sizes": {"width": 1}}):
        pass
    for _ in range(2):
        with lock_output_directory(tmp_path, "job", {"sizes": {"width": (2, 3)}}) as directory:
            (directory / "result").touch()
    with (
        pytest.raises(UserError, match=r"sizes.width is \[2, 3\] there and 4 here"),
        lock_output_directory(tmp_path, "job", {"sizes": {"width": 4}}),
    ):
        pass


def test_lock_rejects_and_preserves_unrelated_files(tmp_path):
    (tmp_path / "thesis.tex").touch()
    for path, message in ((tmp_path, "other files"), (tmp_path / "thesis.tex", "is a file")):
        with pytest.raises(UserError, match=message), lock_output_directory(path, "job", {}):
            pass
    assert [entry.name for entry in tmp_path.iterdir()] == ["thesis.tex"]


def test_locked_directory_rejects_second_lock_and_keeps_record(tmp_path):
    with lock_output_directory(tmp_path, "job", {"seed": 0}):
        with (
            pytest.raises(UserError, match="another command"),
            lock_output_directory(tmp_path, "job", {"seed": 1}),
        ):
            pass
        assert read_document(tmp_path / "job.json", "job") == {"seed": 0}


def test_lock_migrates_record_only_once(tmp_path):
    def lock_with_hash(value):
        identity = {"seed": 0, "hash": value}
        return lock_output_directory(
            tmp_path, "run", identity, migrate_record=lambda old: {"hash": value} | old
        )

    with lock_output_directory(tmp_path, "run", {"seed": 0}):
        (tmp_path / "result").touch()
    with lock_with_hash("a"):
        pass
    with pytest.raises(UserError, match="hash is 'a' there and 'b' here"), lock_with_hash("b"):
        pass
