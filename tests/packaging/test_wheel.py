"""The contents and behavior of the built wheel."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TYPED_PROGRAM = """\
import manifold_sae as ms

world = ms.load_world("tiny")
reveal_type(world)
reveal_type(ms.train(world))
ms.train(world, width="wide")
ms.trian(world)
"""
KERNEL_PROGRAM = """
import tempfile, torch

def raise_permission_error(*_, **__):
    raise PermissionError

tempfile.TemporaryFile = raise_permission_error  # Numba's write test; root ignores permissions
from manifold_sae.ops.dispatch import compile_kernel

@compile_kernel
def double(x):
    x *= 2

double(x := torch.ones(1))
print(x.item())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("dist"))
    (path,) = WheelBuilder(str(ROOT)).build(directory=directory, versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_wheel_contains_stubs_and_templates_without_caches(wheel):
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    source = ROOT / "src"
    files = (path for path in (source / "manifold_sae").rglob("[!.]*") if path.is_file())
    assert shipped == {
        p.relative_to(source).as_posix() for p in files if "__pycache__" not in p.parts
    }
    for name in ("py.typed", "__init__.pyi", "report/page/base.html", "report/page/style.css"):
        assert f"manifold_sae/{name}" in shipped


def test_mypy_reads_the_types_of_the_installed_wheel(wheel, tmp_path):
    """Install only the wheel, so that mypy does not read torch."""
    venv.create(venv_directory := tmp_path / "venv", symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", {"base": venv_directory, "platbase": venv_directory})
    wheel.extractall(paths["purelib"])
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    python = Path(paths["scripts"], "python")
    command = [sys.executable, "-E", "-m", "mypy", "--strict", f"--python-executable={python}"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    process = subprocess.run(
        [*command, "program.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    world, sae, wrong_type, misspelled, _ = process.stdout.splitlines()
    assert world.endswith('.World"')
    assert sae.endswith('.SAE"')
    assert 'Argument "width" to "train" has incompatible type' in wrong_type
    assert 'has no attribute "trian"' in misspelled


def test_kernels_run_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "program.py").write_text(KERNEL_PROGRAM)
    assert subprocess.check_output([sys.executable, tmp_path / "program.py"]).strip() == b"2.0"
