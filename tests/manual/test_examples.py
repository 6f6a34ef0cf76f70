"""Run the examples of every page, in order, on small substitutes for the reader's files.

- Python and `msae` commands run on the CPU with `SETTING_OVERRIDES`, four words of each built-in
  concept, and `quick` in place of the large worlds. GPT-2 and MiniLM are the real models.
  `decompose` may fail its gates, and `study` is a dry run.
- `msae` under `torchrun` or `sbatch`, or inside a sentence, is checked against the command line's
  options.
- For `make`, `pip install`, scripts and tests, the target, extra or path must exist. Other programs
  are not checked.
"""

import hashlib
import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt
from typer.main import get_command
from typer.testing import CliRunner

import manifold_sae as ms
from benchmarks.__main__ import BENCHMARKS
from manifold_sae.cli.app import app
from manifold_sae.language.concepts import CONCEPTS
from manifold_sae.manifolds import KINDS
from manifold_sae.saes.base import ARCHITECTURES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EARLIER_PAGES = sorted(ROOT.glob("tests/manual/earlier/*.md"))
"""Pinned examples that the manual no longer shows."""
COMMANDS = get_command(app).commands
NETWORK_PAGES = {"README", "findings", "interventions", "language", "sentences", "streaming"}
LARGE_WORLD = re.compile(r"\b(synthsaebench|manifold)-\d+k\b")

TRAINING = {"samples": 2048, "width": 64, "device": "cpu"}
SETTING_OVERRIDES = {
    "train": TRAINING,
    "bench": TRAINING | {"test_samples": 500},
    "eval": {"samples": 500},
    "evaluate": {"samples": 500},
    "discover": {"samples": 2000},
    "collect": {"tokens": 300},
    "collect_sites": {"tokens": 300},
    "stream": TRAINING | {"samples": 256, "batch_size": 128},
    "explore": TRAINING | {"tokens": 300},
    "difficulty": TRAINING | {"seed": 0},
    "study": {"dry_run": True},
}
"""Settings that override an example's own, by command or function name."""


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def iterate_code_blocks(page):
    """Yield the language and code of each example, and any file name on its first line."""
    for token in parse_markdown(page):
        if token.type == "fence" and token.info in ("python", "sh", "toml"):
            file_name_match = re.match(r"# (\S+\.\w+)\n", token.content)
            yield token.info, token.content, file_name_match and file_name_match[1]


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """Create small versions of the input files that the examples assume."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "examples", directory / "examples")
    for page in PAGES + EARLIER_PAGES:
        for _, code, name in iterate_code_blocks(page):
            if name:
                (directory / name).write_text(code, "utf-8")

    x = ms.load_world("tiny").sample(3000).x
    np.save(directory / "activations.npy", x[:2500])
    np.save(directory / "held_out.npy", x[2500:])
    ms.train("quick", "topk", out=directory / "runs/my-sae", **TRAINING)
    atoms = torch.eye(x.shape[1])
    sizes = {"d_in": len(atoms), "n_feats": len(atoms), "k": 4, "x_mean": x.mean(0), "scale": 1.0}
    weights = {"W_enc": atoms, "W_dec": atoms, "b_pre": torch.zeros(len(atoms))}
    torch.save(sizes | {"state_dict_bf16": weights}, directory / "topk.pt")

    texts = [
        f"It {verb}{' hard' * (len(day) % 3)} on a {day} in {month}."
        for verb in ("rained", "snowed")
        for month in CONCEPTS["months"].words
        for day in CONCEPTS["weekdays"].words
    ]
    table = pd.DataFrame({"text": texts, "round_trip": texts[::-1]})
    for name in ("train", "held_out", "sentences"):
        table.to_csv(directory / f"{name}.csv", index=False)
    np.save(directory / "embeddings.npy", x[: len(table)])
    (directory / "corpus").mkdir()
    for name in ("corpus", "corpus/natural"):
        table.to_json(directory / f"{name}.jsonl", orient="records", lines=True)
    return directory


@pytest.fixture
def example_environment(example_files, tmp_path, monkeypatch):
    """Use a copy of the input files and small settings, and unregister example classes after."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "examples"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("MSAE_CACHE", str(tmp_path / "cache"))

    def override_settings(function, settings):
        return lambda *arguments, **keywords: function(*arguments, **keywords | settings)

    for name in SETTING_OVERRIDES.keys() & set(ms.__all__):
        monkeypatch.setattr(ms, name, override_settings(getattr(ms, name), SETTING_OVERRIDES[name]))
    for name, concept in CONCEPTS.items():
        reduced_fields = {"words": concept.words[:4], "examples": concept.examples[:1]}
        monkeypatch.setitem(
            CONCEPTS, name, concept.replace(**reduced_fields, prompts=concept.prompts[:1])
        )
    yield
    modules = {"example", *(path.stem for path in example_files.glob("*.py"))}
    for registry in (ARCHITECTURES, KINDS):
        for name in [name for name, cls in registry.items() if cls.__module__ in modules]:
            del registry[name]
    for name in modules:
        sys.modules.pop(name, None)


def run_command_line(line):
    program, *words = shlex.split(line, comments=True) or [None]
    if program == "msae":
        for key, value in SETTING_OVERRIDES.get(words[0], {}).items():
            words.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}"))
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        failed_gate = words[0] == "decompose" and result.exit_code == 1  # the SAE is barely trained
        assert result.exit_code == 0 or failed_gate, f"{line}\n{result.output}"


def list_example_pages():
    for page in PAGES + EARLIER_PAGES:
        if any(iterate_code_blocks(page)):
            marks = [pytest.mark.network] if page.stem in NETWORK_PAGES else []
            yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(list_example_pages()))
def test_page_examples_run(page, example_environment):
    namespace = {"__name__": "example", "ms": ms}
    examples = [(language, code) for language, code, name in iterate_code_blocks(page) if not name]
    for _, _, name in iterate_code_blocks(page):
        assert not name or any(Path(name).stem in code for _, code in examples), f"{name} is unused"
    for language, code in examples:
        assert language != "toml", "name its file in a comment on the first line"
        code = LARGE_WORLD.sub("quick", code)
        if language == "python":
            exec(compile(code, f"an example in {page.name}", "exec"), namespace)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_command_line(line)


def list_python_examples(page):
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_bytes())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [code for language, code, _ in iterate_code_blocks(page) if language == "python"]


def test_pinned_python_examples_are_run_unchanged():
    """pinned_examples.json has the hash of each Python example in the manual at commit 80f446b.

    `test_page_examples_run` runs the pages, and `make docs` runs the notebooks.
    """
    pages = [*PAGES, *EARLIER_PAGES, *ROOT.glob("docs/notebooks/*.ipynb")]
    examples = (code for page in pages for code in list_python_examples(page))
    hashes = {hashlib.sha256(code.encode()).hexdigest()[:10] for code in examples}
    pinned = json.loads(Path(__file__).with_name("pinned_examples.json").read_bytes())
    changed_pages = [page for page, expected in pinned.items() if not hashes.issuperset(expected)]
    assert changed_pages == [], "copy the previous examples to tests/manual/earlier/PAGE.md"


def find_unknown_names(line):
    """Return the commands, options, targets, extras and paths in `line` that do not exist."""
    if call := re.search(r"\b(?:msae|manifold_sae\.cli) ([a-z]+)([^#]*)", line):
        if call[1] not in COMMANDS:
            return [call[1]]
        known = {o for p in COMMANDS[call[1]].params for o in (*p.opts, *p.secondary_opts)}
        return [option for option in re.findall(r"--[\w-]+", call[2]) if option not in known]
    if call := re.search(r"-m benchmarks ([a-z_]+)", line):
        return [] if call[1] in BENCHMARKS else [call[1]]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [e for listed in re.findall(r"\.\[([a-z,]+)\]", line) for e in listed.split(",")]
    paths = re.findall(r"(?<![\w/])(?:benchmarks|docs|examples|src|tests)/[\w./-]*", line)
    return [
        *(target for target in re.findall(r"^make ([\w-]+)", line) if target not in targets),
        *(extra for extra in extras if extra not in project["optional-dependencies"]),
        *(path for path in paths if not ((ROOT / path).exists() or "NAME" in path)),
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_mentions_only_existing_commands_and_paths(page):
    inline = [
        c.content for t in parse_markdown(page) for c in t.children or () if c.type == "code_inline"
    ]
    shell = [
        line
        for kind, code, _ in iterate_code_blocks(page)
        if kind == "sh"
        for line in code.splitlines()
    ]
    assert [name for line in inline + shell for name in find_unknown_names(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "msae tarin",
        "sbatch 'msae study --shards 0/2'",
        "make dmeo",
        ".[all,gpu]",
        "tests/gone.py",
        "python -m benchmarks sped",
    ],
)
def test_find_unknown_names_reports_a_misspelled_name(line):
    assert len(find_unknown_names(line)) == 1
