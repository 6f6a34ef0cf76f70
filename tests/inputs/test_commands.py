"""Each command that reads activations gives the same result for every supported file format."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app

pytestmark = pytest.mark.slow

TRAINING = ["--arch", "TopK", "--width", "32", "--l0", "4", "--samples", "2048"]
# Each command's arguments, and the output file with its result (None for standard output).
COMMANDS = {
    "train": (["FILE", *TRAINING], "sae.safetensors"),
    "bench": (["FILE", *TRAINING], "topk/scores.json"),
    "eval": (["SAE", "FILE"], "scores.json"),
    "discover": (["SAE", "FILE", "--json"], None),
    "decompose": (["SAE", "FILE"], "rows.csv"),
    "difficulty": (["FILE", "FILE", *TRAINING[2:], "--seed", "0", "--table", "TABLE"], None),
}
VARIANT_FILES = ["Big Endian Fortran.NPY", "sequences.npz", "bfloat16.PT", "float64.safetensors"]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("My Données")
    x = (ms.load_world("tiny").sample(400).x * 8).round()  # exact in every type below
    np.save(input_directory / "clean.npy", x.numpy())
    with (input_directory / VARIANT_FILES[0]).open("wb") as file:
        np.save(file, np.asfortranarray(x.numpy().astype(">f2")))
    np.savez_compressed(
        input_directory / VARIANT_FILES[1], ids=np.arange(9), h=x.view(8, 50, -1).short().numpy()
    )
    torch.save({"Activations": x.bfloat16().view(8, 50, -1)}, input_directory / VARIANT_FILES[2])
    save_file({"resid": x.double()}, input_directory / VARIANT_FILES[3])
    (input_directory / "cut.npz").write_bytes(
        (input_directory / VARIANT_FILES[1]).read_bytes()[:-100]
    )
    (input_directory / "t.txt").write_text(
        "".join("word " * (1 + n % 9) + "\n" for n in range(400))
    )
    np.save(input_directory / "empty.npy", x[:0].numpy())
    x[200, 3] = torch.inf
    np.save(input_directory / "inf.npy", x.numpy())
    ms.train(
        input_directory / "clean.npy",
        "topk",
        32,
        4,
        samples=2048,
        out=input_directory / "sae",
        progress=False,
    )
    return input_directory


def run_command(command, input_directory, name, output_directory):
    substitutions = {
        "FILE": str(input_directory / name),
        "SAE": str(input_directory / "sae"),
        "TABLE": str(input_directory / "t.txt"),
    }
    arguments = [substitutions.get(word, word) for word in COMMANDS[command][0]]
    return CliRunner().invoke(
        app, [command, *arguments, "--out", str(output_directory)], catch_exceptions=False
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_command_output_is_independent_of_file_format(input_directory, tmp_path, command):
    def read_output(name):
        result, file = (
            run_command(command, input_directory, name, output_directory := tmp_path / name),
            COMMANDS[command][1],
        )
        assert result.exit_code == 0, result.output
        return (
            (output_directory / file).read_bytes()
            if file
            else result.stdout.replace(str(output_directory), "")
        )

    expected = read_output("clean.npy")
    for name in VARIANT_FILES:
        assert read_output(name) == expected, name


@pytest.mark.parametrize("command", COMMANDS)
def test_command_reports_invalid_file_and_exits_with_2(input_directory, tmp_path, command):
    causes = {"cut.npz": "is truncated", "empty.npy": "is empty", "inf.npy": "holds NaN or inf"}
    for name, cause in causes.items():
        result = run_command(command, input_directory, name, tmp_path / name)
        assert result.exit_code == 2
        assert f"{name} {cause}" in result.stderr


def test_api_accepts_sae_path_and_integral_float_count(input_directory):
    world, sae = ms.load_world("tiny"), ms.load_sae(input_directory / "sae")
    x = world.sample(1e3).x
    assert (
        ms.evaluate(input_directory / "sae", x, 5e2).standard == ms.evaluate(sae, x, 500).standard
    )
    with pytest.raises(ms.UserError, match="should be a whole number"):
        world.sample(0.5)
    with pytest.raises(ms.UserError, match="an SAE or its path is needed, not a Tensor"):
        ms.evaluate(x, sae)


def test_world_command_accepts_bom_crlf_and_uppercase_names(tmp_path):
    spec = "Extends = 'TINY'\n\n[[manifolds]]\nshape = 'Circle'\nname = 'hours'\n"
    (path := tmp_path / "My World.TOML").write_text(spec, "utf-8-sig", newline="\r\n")
    result = CliRunner().invoke(app, ["world", str(path), "--json", "--out", str(tmp_path / "a b")])
    assert [manifold["kind"] for manifold in json.loads(result.stdout)["manifolds"]] == ["circle"]


@pytest.mark.parametrize(
    "line",
    ["world FILE", "study FILE", "decompose SAE X --plan FILE", "discover SAE X --concept FILE"],
)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a = 1".encode("utf-16"), "UTF-8"),
        ("a = 'é'".encode("cp1252"), "UTF-8"),
        (b"a = [1, 2", "is truncated"),
        (b"a = " + b"[" * 5000, "limit of 64 levels"),
    ],
    ids=["utf-16", "code page", "truncated", "deep"],
)
def test_command_reports_invalid_toml_and_exits_with_2(
    input_directory, tmp_path, monkeypatch, line, content, cause
):
    monkeypatch.chdir(tmp_path)
    Path("bad.toml").write_bytes(content)
    substitutions = {
        "FILE": "bad.toml",
        "SAE": str(input_directory / "sae"),
        "X": str(input_directory / "clean.npy"),
    }
    result = CliRunner().invoke(app, [substitutions.get(word, word) for word in line.split()])
    assert result.exit_code == 2
    assert "bad.toml" in result.stderr
    assert cause in result.stderr
