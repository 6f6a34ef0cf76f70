"""A user error prints one line, exits with code 2 and modifies no file."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch

EXPECTED_ERRORS = {
    "train missing.npy": "missing.npy: no such file",
    "eval missing tiny": "missing: no such file",
    "report missing": "missing: no such file",
    "bench quik": "did you mean 'quick'",
    "world misspelt.toml": "did you mean 'noise'",
    "train nan.npy": "NaN",
    "bench nan.npy": "NaN",
    "eval RUN nan.npy": "NaN",
    "train empty.npy": "is empty",
    "train cut.npy": "truncated",
    "bench narrow.npy": "too few",
    "eval RUN narrow.npy": "takes 48 dimensions, but the data has 5",
    "eval RUN tiny --samples 0": "samples",
    "train tiny --width 0": "width",
    "train tiny --l0 500": "cannot exceed the width",
    "train tiny --arch topj": "did you mean 'topk'",
    "train tiny --set out=elsewhere": "unknown setting",
    "train tiny --set sizes": "key=value",
    "train tiny --device abacus": "cannot use device",
    "train tiny --import missing.py": "no such file",
    "train tiny --import broken.py": "SyntaxError",
    "train tiny --import json.py": "already loaded",
    "bench tiny --set other.lr=1": "unknown run",
    "bench tiny --arch topk --arch TopK": "two runs",
    "sample tiny -n 0": "cannot sample",
    "sample tiny -n 1000000000000000": "are free",
    "sample tiny --out x.txt": "should end in .npy",
    "export RUN --to onnx": "unknown export target",
    "discover RUN narrow.npy": "takes 48 dimensions",
    "eval RUN tiny --groups notes": "holds no discovery",
    "report notes": "holds no results",
    # Existing files are not overwritten.
    "sample tiny -n 5 --out narrow.npy": "already holds",
    "world tiny --out notes": "already holds other files",
    "train tiny --out notes": "already holds other files",
    "bench tiny --out notes": "already holds other files",
    "export RUN --out notes": "already holds other files",
    "eval RUN tiny --out RUN": "already holds other files",
    "bench tiny --out RUN": "already holds other files",
    "train tiny --out RUN": "holds a different run",
    "train tiny --out nan.npy": "is a file",
    "train tiny --out nan.npy/run": "nan.npy",
    "report RUN --out notes/report.html": "already exists",
}


def read_files(*directories):
    return {
        p: p.read_bytes()
        for directory in directories
        for p in Path(directory).rglob("*")
        if p.is_file()
    }


@pytest.mark.parametrize("line", EXPECTED_ERRORS)
@pytest.mark.slow
def test_user_error_prints_one_line_and_modifies_no_file(msae, run, line, monkeypatch):
    monkeypatch.syspath_prepend(".")  # so that what --import adds to the path is undone
    np.save("nan.npy", np.full((100, 48), np.nan))
    np.save("empty.npy", np.zeros((0, 48)))
    np.save("narrow.npy", np.eye(5))
    Path("cut.npy").write_bytes(Path("nan.npy").read_bytes()[:1000])
    Path("misspelt.toml").write_text("extends = 'tiny'\nnoize = 0.1\n")
    Path("broken.py").write_text("class\n")
    Path("json.py").touch()
    Path("notes").mkdir()
    Path("notes/report.html").write_text("mine")
    before = read_files(".", run)
    result = msae(line.replace("RUN", run), code=2)
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: ")
    assert EXPECTED_ERRORS[line] in message
    assert not result.stdout
    assert read_files(".", run) == before


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EACCES])
def test_failed_write_reports_path_and_leaves_no_file(msae, monkeypatch, error_number):
    def raise_os_error(_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", raise_os_error)
    result = msae("sample tiny -n 10 --out x.npy", code=2)
    assert result.stderr.splitlines()[-1].startswith(f"Error: x.npy: {os.strerror(error_number)}")
    assert not list(Path().iterdir())


def test_torch_out_of_memory_prints_error_without_traceback(msae, monkeypatch):
    monkeypatch.setattr(
        "manifold_sae.pipelines.training_source.open_source", lambda *_: torch.empty(2**58)
    )
    assert msae("train tiny", code=2).stderr.startswith("Error: out of memory")
