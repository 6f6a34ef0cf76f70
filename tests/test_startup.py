"""Imports and environment of a new process, which dominate a short command's time."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def run_python(code, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GOMP_", "OMP_WAIT"))}
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=inherited | environment, text=True).split()


def test_slow_libraries_import_lazily_except_in_study_workers():
    report = "print(','.join(slow & set(sys.modules)) or '-')"
    before, after = run_python(
        "import sys, manifold_sae as ms\n"
        "slow = {'sklearn', 'scipy.stats', 'matplotlib', 'torch._dynamo'}\n"
        "ms.load_world, ms.train, ms.evaluate, ms.discover, ms.load_sae, ms.collect\n"
        "ms.load_world(dict(extends='tiny', orthogonalisation={}))\n"
        f"{report}\nimport manifold_sae.studies.workers\n{report}"
    )
    assert before == "-"
    assert "sklearn" in after


@pytest.mark.parametrize(
    ("environment", "expected_spin_count"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "None")],
)
def test_import_sets_openmp_spin_count_unless_configured(environment, expected_spin_count):
    code = "import os, manifold_sae; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert run_python(code, **environment) == [expected_spin_count]


@pytest.mark.pitfall("clean exit")
def test_command_that_imports_triton_exits_without_leak_messages(tmp_path):
    pytest.importorskip("triton")  # transformers imports it, in `embed` and `explore`
    (tmp_path / "uses_triton.py").write_text("import triton\n")
    arguments = ["export", "missing", "--import", "uses_triton"]
    command = [sys.executable, "-m", "manifold_sae.cli", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.splitlines() == ["Error: missing: no such file or directory"]
