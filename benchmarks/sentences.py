"""The measurements of docs/sentences.md.

python -m benchmarks sentences speed        1,500 rows at the size of the SONAR experiment
python -m benchmarks sentences memory       100,000 rows at that size, through the command
python -m benchmarks sentences chain DIR    DIR has the tables of `sentences_corpus`
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import manifold_sae as ms
from benchmarks import REPOSITORY_ROOT
from benchmarks.timing import get_child_usage, time_call
from manifold_sae.sentences import decompose
from manifold_sae.sentences.density import compute_density
from manifold_sae.sentences.row_metrics import compute_row_metrics

D_IN, WIDTH, K = 1024, 16_384, 32
PLAN = REPOSITORY_ROOT / "examples" / "sonar-plan.toml"


def run_command(*arguments):
    command = [sys.executable, "-m", "manifold_sae.cli", *map(str, arguments)]
    exit_code = subprocess.run(command).returncode
    if exit_code > 1:  # a failed gate is a result
        sys.exit(exit_code)


def write_inputs(directory, row_count):
    """Write random weights and rows. The cost does not depend on their values."""
    torch.manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(WIDTH, D_IN)).bfloat16()
    state = {
        "W_enc": atoms.T,
        "W_dec": atoms,
        "b_enc": torch.zeros(WIDTH),
        "b_pre": torch.zeros(D_IN),
    }
    sizes = {"d_in": D_IN, "n_feats": WIDTH, "k": K, "x_mean": torch.zeros(D_IN), "scale": 1.0}
    torch.save({"state_dict_bf16": state} | sizes, directory / "sae.pt")
    np.save(directory / "x.npy", torch.randn(row_count, D_IN))
    rng = np.random.default_rng(0)
    words = (rng.zipf(1.3, size) % 30_000 for size in rng.integers(4, 40, row_count))
    texts = [" ".join(f"w{word}" for word in sentence) for sentence in words]
    pd.DataFrame({"text": texts, "chrf": rng.random(row_count)}).to_csv(
        directory / "t.csv", index=False
    )


def print_duration(label, function):
    print(f"{label}: {time_call(function):.2f} s")


def measure_speed(directory):
    write_inputs(directory, 1500)
    sae, x = ms.load_sae(directory / "sae.pt"), torch.from_numpy(np.load(directory / "x.npy"))
    print(torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads(), "threads")
    for label in ("first call", "again", "again"):
        print_duration(
            f"row metrics, {label}",
            lambda: (compute_row_metrics(sae, x), compute_density(x, sae.device)),
        )
    print_duration("with the summary and the atoms", lambda: decompose(sae, x, directory / "t.csv"))


def measure_memory(directory):
    write_inputs(directory, 100_000)
    files = (directory / "sae.pt", directory / "x.npy", "--table", directory / "t.csv")
    run_command("decompose", *files, "--out", directory / "out")
    cpu_seconds, peak_memory = get_child_usage()
    print(f"peak {peak_memory:.2f} GB, {cpu_seconds:.0f} CPU s")
    print(f"report {(directory / 'out/report.html').stat().st_size / 1e6:.0f} MB")


def run_pipeline(directory):
    train, held_out, round_trips = (
        directory / name for name in ("train", "held_out", "round_trips")
    )
    run_command("embed", directory / "train.csv", "--out", train)
    run_command("embed", directory / "held_out.csv", "--out", held_out)
    run_command("embed", directory / "held_out.csv", "--column", "round_trip", "--out", round_trips)
    run_command(
        "difficulty",
        train,
        held_out,
        "--pair",
        round_trips,
        "--samples",
        500_000,
        "--out",
        directory / "study",
    )
    # Sixteen atoms a dimension, as in the SONAR experiment.
    sae = directory / "study" / "width-6144-seed-100"
    run_command(
        "decompose",
        sae,
        held_out,
        "--pair",
        round_trips,
        "--plan",
        PLAN,
        "--out",
        directory / "decomposition",
    )


def run_benchmark(parser, arguments):
    jobs = {"speed": measure_speed, "memory": measure_memory, "chain": run_pipeline}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("directory", type=Path, nargs="?", help="default: a temporary directory")
    options = parser.parse_args(arguments)
    if options.job == "chain" and not options.directory:
        parser.error("job=chain requires the directory that `sentences_corpus` wrote")
    with tempfile.TemporaryDirectory() as temporary_directory:
        jobs[options.job](options.directory or Path(temporary_directory))
