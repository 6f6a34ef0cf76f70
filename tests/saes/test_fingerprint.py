import importlib
import os
import subprocess
import sys

import pytest

from manifold_sae.saes import SAESpec
from manifold_sae.saes.base import ARCHITECTURES
from manifold_sae.saes.fingerprint import fingerprint_architecture, fingerprint_sae

SOURCE = """
import dataclasses, functools
import torch
import fingerprint_helpers
from manifold_sae.saes import LinearSAE

GAIN = 1.5
WEIGHTS = torch.tensor([1.25])
CONFIG = {"offset": 2.5, "modes": {"a", "b", "c"}}

@dataclasses.dataclass(slots=True)
class Settings:
    margin: float

SETTINGS = Settings(margin=7.5)

@functools.cache
def get_gain(power=3.5):
    return GAIN**power

class Base(LinearSAE):
    slope = 4.5

    @property
    def bound(self):
        return 5.5

class Mine(Base):
    arch = "fingerprinted"

    class Options(LinearSAE.Options):
        size: int = 2

    @torch.no_grad()
    def code(self, u):
        'A docstring.'
        from fingerprint_lazy import shift
        return [fingerprint_helpers.scale(u) * get_gain() + shift(6.5), CONFIG, WEIGHTS, SETTINGS]
"""
MODULES = {
    "fingerprint_helpers": "def scale(u):\n    return 8.5 * u\n",
    "fingerprint_lazy": "def shift(u):\n    return 9.5 + u\n",
}


@pytest.fixture
def define_class(tmp_path, monkeypatch):
    """Define the class with no source file, as a notebook does, after one text replacement."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def execute_source(old="", new=""):
        for name, source in MODULES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        namespace = {"__name__": "__main__"}
        exec(SOURCE.replace(old, new), namespace)
        return namespace["Mine"]

    yield execute_source
    ARCHITECTURES.pop("fingerprinted", None)


def test_built_in_architectures_have_no_fingerprint():
    assert fingerprint_architecture(ARCHITECTURES["adaptive"]) is None


@pytest.mark.parametrize("constant", ["1.25", *(f"{digit}.5" for digit in range(1, 10))])
def test_fingerprint_covers_bases_helpers_and_constants(define_class, constant):
    original = fingerprint_architecture(define_class())
    assert fingerprint_architecture(define_class(constant, "0.125")) != original


def test_fingerprint_ignores_comments_docstrings_and_unused_code(define_class):
    original = fingerprint_architecture(define_class())
    for old, new in [("A docstring.", "Edited."), ("GAIN = 1.5", "# Note\nUNUSED = 0\nGAIN = 1.5")]:
        assert fingerprint_architecture(define_class(old, new)) == original


def test_fingerprint_survives_instantiation(define_class):
    cls = define_class()
    original = fingerprint_architecture(cls)
    cls(SAESpec(arch=cls.arch, d_in=2, width=4)).code(1.0)
    assert fingerprint_architecture(cls) == original


@pytest.mark.slow
def test_fingerprint_is_equal_across_processes(define_class, tmp_path):
    expected = fingerprint_architecture(define_class())
    script = SOURCE + (
        "from manifold_sae.saes.fingerprint import fingerprint_architecture\n"
        "print(fingerprint_architecture(Mine))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output.decode().strip() == expected


@pytest.mark.slow
def test_fingerprint_follows_a_long_chain_of_helpers(define_class):
    chain = "".join(f"def step_{index}(): return step_{index + 1}()\n" for index in range(2000))
    fingerprints = {
        fingerprint_architecture(
            define_class("GAIN = 1.5", f"{chain}step_2000 = {last}\nGAIN = step_0")
        )
        for last in ("int", "float")
    }
    assert len(fingerprints) == 2


def test_sae_fingerprint_covers_spec_metadata_and_weights():
    saes = [SAESpec(arch="topk", d_in=4, width=8, l0=l0).build() for l0 in (2, 2, 3, 2, 2)]
    saes[3].metadata["source"] = {"layer": 3}
    saes[4].W_dec.data[0, 0] = 1
    fingerprints = [fingerprint_sae(sae) for sae in saes]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 4
