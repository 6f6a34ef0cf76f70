"""Path and URL resolution in `load_sae`, with a local directory as a mock of the hub."""

import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

import manifold_sae as ms


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock hub that serves `tmp_path/hub/owner/name/revision` into `tmp_path/cache`."""

    def snapshot_download(repo_id, *, revision, allow_patterns):
        root = tmp_path / "hub" / repo_id / (revision or "main")
        if not root.exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("no such repository")
        names = [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, tmp_path / "cache" / name)
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return tmp_path / "hub"


@pytest.mark.parametrize(
    ("url", "directory"),
    [
        ("hf://lab/saes", "main"),
        ("hf://lab/saes/blocks.7/width_16k/", "main/blocks.7/width_16k"),
        ("hf://lab/saes@v2/layers.3", "v2/layers.3"),
        (Path("hf://lab/saes/layers.3"), "main/layers.3"),
    ],
)
def test_hub_url_downloads_only_requested_sae(
    hub, make_saelens_sae, assert_outputs, x, tmp_path, url, directory
):
    reference, directory = make_saelens_sae("jumprelu"), hub / "lab/saes" / directory
    reference.save_model(directory)
    (directory / "trainer_state.pt").touch()
    make_saelens_sae("standard").save_model(directory / "another")
    assert_outputs(ms.load_sae(url), x, reference.encode(x), reference(x))
    fetched = sorted(file.name for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert fetched == ["cfg.json", "sae_weights.safetensors"]


def test_native_format_loads_from_hub(hub, make_saelens_sae, assert_outputs, x, tmp_path):
    reference = make_saelens_sae("standard")
    reference.save_model(tmp_path / "saelens")
    ms.load_sae(tmp_path / "saelens").save(hub / "lab/saes/main")
    assert_outputs(ms.load_sae("hf://lab/saes"), x, reference.encode(x), reference(x))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://lab/absent", "cannot download hf://lab/absent: no such repository"),
        ("hf://lab/saes/layers.99", "holds no SAE"),
        ("hf://lab", "should have the form"),
        ("lab/saes", "no such file or"),
    ],
)
def test_invalid_url_raises_user_error(hub, make_saelens_sae, url, message):
    make_saelens_sae("standard").save_model(hub / "lab/saes/main/layers.0")
    with pytest.raises(ms.UserError, match=message):
        ms.load_sae(url)


def test_missing_extra_error_contains_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ms.UserError, match=r"'hub' extra.*pip install 'huggingface-hub>="):
        ms.load_sae("hf://lab/saes")


def test_parent_directory_error_lists_sae_subdirectories(make_saelens_sae, tmp_path):
    for layer in (0, 1):
        make_saelens_sae("standard").save_model(tmp_path / f"layers.{layer}")
    with pytest.raises(ms.UserError, match=r"name one of them: layers\.0, layers\.1"):
        ms.load_sae(tmp_path)


def test_weight_file_path_resolves_to_its_directory(make_saelens_sae, tmp_path):
    weights, _ = make_saelens_sae("standard").save_model(tmp_path / "my SAE")
    assert ms.load_sae(weights).width == 24
