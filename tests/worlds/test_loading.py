import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import manifold_sae as ms
from manifold_sae.worlds import get_preset, open_source

TOML = """
extends = "quick"
noise = 0.1
correlation = false

[scalars.rates]
max = 0.3

[[manifolds]]
name = "heures de la journée"
shape = { kind = "circle", harmonics = [0.8, 0.2] }
points = 24
magnitude = [5, 7]
"""


def test_toml_extends_a_preset_key_by_key(tmp_path):
    path = tmp_path / "My World.TOML"
    path.write_text(TOML, encoding="utf-8-sig", newline="\r\n")
    spec, base = open_source(str(path)).spec, get_preset("quick")
    assert (spec.name, spec.noise, spec.correlation) == ("My World", 0.1, None)
    assert spec.scalars == base.scalars.replace(rates=base.scalars.rates.replace(max=0.3))
    assert (spec.d, spec.trees) == (base.d, base.trees)
    assert spec.manifold_names == ["heures de la journée"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("d = ", "is not TOML"),
        ("d = " + "[" * 10_000, "nested deeper"),
        ("extends = 'tiny'\n[scalars]\ncuont = 3", "scalars: .*did you mean 'count'"),
        ("extends = 'tniy'", "did you mean 'tiny'"),
        ("extends = 'tiny'\nnoise = nan", "noise: .*finite"),
        ("d = 8", "at least one scalar or manifold"),
        ("d = 2\n[[manifolds]]\nshape = 'sphere'", "spans 3 dimensions, but d=2"),
        ("d = 9\n[[manifolds]]\nshape = 'cricle'", "did you mean 'circle'"),
        (
            "d = 9\n[[manifolds]]\nshape = 'circle'\nparent = 0",
            "no scalar or earlier manifold",
        ),
        ("d = 9\n[[manifolds]]\nshape = 'circle'\nsmoothing = 1", "requires discrete points"),
        ("d = 9\n[[manifolds]]\nshape = 'circle'\ncoupling = 1", "product of 2 circles"),
        ("extends = 'tiny'\nactive = 2", "active=2 excludes trees"),
        ("d = 65536\nscalars.count = 1000000", "exceeds the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_spec_reports_cause(tmp_path, text, message):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(ms.UserError, match=message):
        ms.load_world(tmp_path / "w.toml")


@pytest.mark.parametrize("name", ["tiny", "zoo", {"extends": "tiny", "superposition": 0.5}])
def test_save_load_restores_spec_and_rows(tmp_path, name):
    world = ms.load_world(name, seed=4)
    world.save(tmp_path)
    loaded = open_source(tmp_path)
    assert (loaded.spec, loaded.identity()) == (world.spec, world.identity())
    assert torch.equal(loaded.sample(100).x, world.sample(100).x)


def test_saving_never_overwrites_another_world(tmp_path):
    for _ in range(2):
        ms.load_world("tiny").save(tmp_path)
    with pytest.raises(ms.UserError, match="seed is 0 there and 1 here"):
        ms.load_world("tiny", seed=1).save(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["spec"].update(noise=0), "was edited"),
        (lambda record: record["spec"]["scalars"].update(count=40), "was edited"),
        (lambda record: record.pop("identity"), "was edited"),
        (lambda record: record.update(version=99), "upgrade"),
    ],
)
def test_modified_record_is_rejected(tmp_path, change, message):
    ms.load_world("tiny").save(tmp_path)
    record = json.loads((tmp_path / "world.json").read_text())
    change(record)
    (tmp_path / "world.json").write_text(json.dumps(record))
    with pytest.raises(ms.UserError, match=message):
        ms.load_world(tmp_path)


def test_corrupt_tensors_are_rejected(tmp_path):
    ms.load_world("tiny").save(tmp_path)
    path = tmp_path / "world.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"means": tensors["means"][:-1].clone()}, path)
    with pytest.raises(ms.UserError, match="was edited"):
        ms.load_world(tmp_path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ms.UserError, match="truncated"):
        ms.load_world(tmp_path)


def test_load_world_rejects_empty_directory_and_missing_file(tmp_path):
    with pytest.raises(ms.UserError, match="is not a world"):
        ms.load_world(tmp_path)
    with pytest.raises(ms.UserError, match="no such file"):
        ms.load_world(tmp_path / "absent.toml")
