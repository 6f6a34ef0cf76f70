"""Names that are stored, hashed or looked up as strings, so that a rename would fail silently.

stored_names.json holds the expected names. Add new names to it, but never edit an existing one.
"""

import dataclasses
import hashlib
import importlib
import json
import pkgutil
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import manifold_sae as ms
from manifold_sae.core import seeds
from manifold_sae.core.spec import Spec
from manifold_sae.discovery import Family, Feature
from manifold_sae.interop import loading  # noqa: F401  (registers the imported architectures)
from manifold_sae.manifolds import KINDS
from manifold_sae.saes import SAESpec
from manifold_sae.saes.base import ARCHITECTURES

EXAMPLES = Path(__file__).parent / "version-1"
EXPECTED = json.loads(Path(__file__).with_name("stored_names.json").read_bytes())
TRAINING = {"width": 16, "l0": 3, "batch_size": 64, "device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def world():
    return ms.load_world(EXAMPLES / "world")


def build_sae(name):
    """Build the SAE that loads the tensors listed under `name`, such as `adaptive/whitened`."""
    spec = SAESpec(arch=name.partition("/")[0], d_in=8, width=16, l0=3)
    return ARCHITECTURES[spec.arch].build_stored(spec, EXPECTED["state_dict"].get(name, ()))


def list_key_paths(document, prefix=""):
    """Return the path of every key in JSON data. List indices and numeric keys become `*`."""
    if isinstance(document, list):
        return {path for item in document for path in list_key_paths(item, f"{prefix}/*")}
    paths = set()
    for key, value in document.items() if isinstance(document, dict) else ():
        path = f"{prefix}/{'*' if key.isdigit() else key}"
        paths |= {path} | list_key_paths(value, path)
    return paths


def list_subclasses(cls):
    return [found for child in cls.__subclasses__() for found in (child, *list_subclasses(child))]


@pytest.mark.parametrize("arch", EXPECTED["state_dict"])
def test_state_dict_keys_are_unchanged(arch):
    assert sorted(build_sae(arch).state_dict()) == EXPECTED["state_dict"][arch]


@pytest.mark.parametrize("arch", EXPECTED["in_input_units"])
def test_tensors_in_input_units_exist(arch):
    sae = build_sae(arch)
    existing_names = [name for name in sae.in_input_units if hasattr(sae, name)]
    assert existing_names == EXPECTED["in_input_units"][arch]
    if sae.in_input_units != ms.SAE.in_input_units:  # the default lists optional tensors
        assert existing_names == list(sae.in_input_units)


@pytest.mark.parametrize("arch", EXPECTED["options"])
def test_architecture_option_names_are_unchanged(arch):
    assert set(ARCHITECTURES[arch].Options.model_fields) >= set(EXPECTED["options"][arch])


def test_manifold_field_names_are_unchanged():
    for kind, expected_fields in EXPECTED["manifolds"].items():
        assert set(KINDS[kind].model_fields) >= set(expected_fields), kind


@pytest.mark.slow
def test_spec_field_names_are_unchanged():
    """Specs are matched by their fields, since a class name is not stored and may change."""
    for package in ("language", "pipelines", "studies"):
        path = importlib.import_module(f"manifold_sae.{package}").__path__
        for module in pkgutil.walk_packages(path, f"manifold_sae.{package}."):
            importlib.import_module(module.name)
    field_sets = [set(cls.model_fields) for cls in list_subclasses(Spec)]
    for label, expected_fields in EXPECTED["specs"].items():
        assert any(fields >= set(expected_fields) for fields in field_sets), label


def test_world_tensor_keys_are_unchanged(world, tmp_path):
    world.save(tmp_path)
    expected = load_file(EXAMPLES / "world/world.safetensors")
    assert load_file(tmp_path / "world.safetensors").keys() == expected.keys()


@pytest.mark.parametrize(("arch", "example"), [("topk", "run"), ("adaptive", "adaptive_run")])
def test_checkpoint_keys_are_unchanged(world, tmp_path, arch, example):
    checkpoint, keys = tmp_path / "checkpoint.safetensors", set()

    def record_keys(*_):
        if checkpoint.exists():
            keys.update(load_file(checkpoint))

    settings = TRAINING | {"samples": 3 * 64, "checkpoint_seconds": 0}
    ms.train(world, arch, out=tmp_path, observer=record_keys, **settings)
    stored = load_file(EXAMPLES / example / "checkpoint.safetensors")
    assert keys == set(
        SAESpec(arch=arch, d_in=8, width=16, l0=3).build().migrate_checkpoint(stored)
    )


def test_discovery_keys_are_unchanged(tmp_path):
    example = shutil.copytree(EXAMPLES / "discovery", tmp_path / "example")
    ms.load_discovery(example).save(copy := tmp_path / "copy")
    expected_tensors = load_file(example / "features.safetensors")
    centers = {key.replace("/axes", "/center") for key in expected_tensors if "/axes" in key}
    assert load_file(copy / "features.safetensors").keys() == expected_tensors.keys() | centers
    for name in ("discovery.json", "features.json"):
        actual, expected = (json.loads((path / name).read_bytes()) for path in (copy, example))
        assert list_key_paths(actual) >= list_key_paths(expected)
    family, inherited = ({f.name for f in dataclasses.fields(c)} for c in (Family, Feature))
    assert family == {*EXPECTED["family"], *inherited}


def test_derive_seed_values_are_unchanged():
    assert seeds.derive_seed(0, "initialise") == EXPECTED["seeds"]["0/initialise"]
    assert seeds.derive_seed(3, "review", 50, 0) == EXPECTED["seeds"]["3/review/50/0"]


def record_seed_labels(monkeypatch):
    """Build a world, train, evaluate and discover, and return the labels of all derived seeds."""
    labels = set()

    def hash_and_record(name, **options):
        labels.add("/".join(part for part in name.decode().split("/") if not part.isdigit()))
        return hashlib.blake2b(name, **options)

    monkeypatch.setattr(seeds, "hashlib", SimpleNamespace(blake2b=hash_and_record))
    world = ms.load_world(json.loads((EXAMPLES / "world/world.json").read_bytes())["spec"], 7)
    world.sample(1)
    ms.train(world, "topk", samples=100 * 64, **TRAINING)
    oracle = world.oracle_sae()
    seed = 8_675  # used by no other test, since some geometry routines cache their draws by seed
    ms.evaluate(oracle, world, 1000, geometry=True, seed=seed)
    ms.discover(oracle, world, samples=1000, seed=seed).describe()
    return labels


@pytest.mark.slow
def test_seed_labels_are_unchanged(monkeypatch):
    assert record_seed_labels(monkeypatch) >= set(EXPECTED["seed_labels"])


def test_trainer_calls_every_overridable_hook(world, monkeypatch):
    hook_names = {"code", "training_code", "train_step", "initialise", "calibrate"}
    hook_names |= {"fresh_rows", "revise", "constrain_weights", "freedom", "fold"}
    base, called_names = ARCHITECTURES["topk"], set()

    def create_override(name):
        def record_call(self, *arguments, **keywords):
            called_names.add(name)
            return getattr(base, name)(self, *arguments, **keywords)

        return record_call

    subclass = type("RecordingTopK", (base,), {name: create_override(name) for name in hook_names})
    monkeypatch.setitem(ARCHITECTURES, "topk", subclass)
    ms.evaluate(ms.train(world, "topk", samples=100 * 64, **TRAINING), world, 500)
    assert called_names == hook_names


def train_adaptive(world, without=()):
    return ms.train(world, "adaptive", samples=20 * 64, without=without, **TRAINING)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["whitening", "growth", "nesting", "pruning"])
def test_adaptive_without_changes_the_trained_weights(world, part):
    assert not torch.equal(train_adaptive(world, (part,)).W_dec, train_adaptive(world).W_dec)
