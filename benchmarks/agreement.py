"""Compare our sampler and standard scores with SAELens's, on a 16k world that SAELens builds.

The world has the published configuration without orthogonalization, which changes no firing. Each
statistic is a difference between the samplers over its standard error, so its root mean square
should be near 1. The same world without correlation is the negative control.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import sae_lens
import scipy.sparse
import torch
from sae_lens import synthetic

import manifold_sae as ms
from benchmarks.saelens_reference import build_published_config
from benchmarks.tables import print_table
from benchmarks.worlds import BATCH_SIZE
from manifold_sae.core.seeds import derive_seed
from manifold_sae.evaluation import examine
from manifold_sae.ops import Codes
from manifold_sae.worlds import get_preset
from manifold_sae.worlds.gates import build_distribution

PAIRED_FEATURES = 128


def sample_our_firings(world: ms.World, rows: int, seed: int) -> scipy.sparse.csr_array:
    key = derive_seed(seed, "agreement")
    blocks = (
        world.generate_batch(key, start, count).scalars for start, count in world.blocks(rows)
    )
    return Codes.concatenate(list(blocks)).to_scipy().astype(float)


def sample_saelens_firings(model: synthetic.SyntheticModel, rows: int) -> scipy.sparse.csr_array:
    sample_batch = model.activation_generator.sample
    blocks = [Codes.from_dense(sample_batch(BATCH_SIZE)) for _ in range(rows // BATCH_SIZE)]
    return Codes.concatenate(blocks).to_scipy().astype(float)


def compute_count_z_scores(ours: np.ndarray, theirs: np.ndarray, n: int, m: int) -> np.ndarray:
    """Return two-proportion z-scores where the smaller sample expects at least five firings."""
    pooled = (ours + theirs) / (n + m)
    errors = np.sqrt(pooled * (1 - pooled) * (1 / n + 1 / m))
    is_testable = pooled * min(n, m) >= 5
    return (ours / n - theirs / m)[is_testable] / errors[is_testable]


def compute_magnitude_z_scores(
    ours: scipy.sparse.sparray, theirs: scipy.sparse.sparray
) -> np.ndarray:
    """Return z-scores of each feature's mean active value, with our larger sample's variance."""
    n, m = (ours > 0).sum(0), (theirs > 0).sum(0)
    is_testable = np.flatnonzero((n >= 50) & (m >= 5))
    ours, theirs, n, m = (
        ours[:, is_testable],
        theirs[:, is_testable],
        n[is_testable],
        m[is_testable],
    )
    mean = ours.sum(0) / n
    variance = ours.power(2).sum(0) / n - mean**2
    return (mean - theirs.sum(0) / m) / np.sqrt(variance * (1 / n + 1 / m))


def compute_z_scores(
    ours: scipy.sparse.sparray, theirs: scipy.sparse.sparray
) -> dict[str, np.ndarray]:
    sizes, active = (
        (ours.shape[0], theirs.shape[0]),
        [(s > 0).astype(float) for s in (ours, theirs)],
    )
    upper = np.triu_indices(PAIRED_FEATURES, 1)
    pairs = [(f.T @ f).toarray()[upper] for f in (s[:, :PAIRED_FEATURES] for s in active)]
    return {
        "rate of each feature": compute_count_z_scores(*(s.sum(0) for s in active), *sizes),
        "mean magnitude of each feature": compute_magnitude_z_scores(ours, theirs),
        "mean squared magnitude": compute_magnitude_z_scores(ours.power(2), theirs.power(2)),
        "co-firing of each pair of roots": compute_count_z_scores(*pairs, *sizes),
    }


def count_hierarchy_violations(
    firings: scipy.sparse.sparray, parents: np.ndarray
) -> tuple[int, int]:
    """Count firings of a child without its parent, and firings with an exclusive sibling."""
    rows, features = firings.nonzero()
    has_parent = parents[features] >= 0
    parent_keys = rows[has_parent].astype(np.int64) * len(parents) + parents[features[has_parent]]
    orphans = ~np.isin(parent_keys, rows.astype(np.int64) * len(parents) + features)
    return int(orphans.sum()), len(parent_keys) - len(np.unique(parent_keys))


def compare_samplers(
    model: synthetic.SyntheticModel, world: ms.World, rows: int, seed: int
) -> None:
    gates = replace(world.distribution, factors=world.distribution.factors[:, :0])
    uncorrelated = ms.World(world.spec, None, gates, world.dictionary, world.bias)
    theirs = sample_saelens_firings(model, rows)
    ours, control = (sample_our_firings(w, 10 * rows, seed) for w in (world, uncorrelated))
    print(f"{theirs.shape[0]:,} rows of SAELens against {ours.shape[0]:,} of ours\n")
    table = [("Statistic", "Compared", "RMS z", "Largest z", "RMS z without correlation")]
    control_z_scores = compute_z_scores(control, theirs)
    for name, z in compute_z_scores(ours, theirs).items():
        rms, control_rms = (np.sqrt(np.mean(values**2)) for values in (z, control_z_scores[name]))
        table.append((name, f"{len(z):,}", f"{rms:.3f}", f"{np.abs(z).max():.1f}", control_rms))
    print_table(table)
    table = [
        ("Sampler", "L0", "Its std", "Children without a parent", "Exclusive siblings together")
    ]
    for name, firings in (("SAELens", theirs), ("ours", ours)):
        l0 = np.diff(firings.indptr)
        mean = f"{l0.mean():.2f} ± {l0.std() / len(l0) ** 0.5:.2f}"
        violation_counts = count_hierarchy_violations(firings, world.distribution.parents.numpy())
        table.append((name, mean, l0.std(), *violation_counts))
    print_table(table)
    rates = build_distribution(get_preset("synthsaebench-16k"), seed).rates
    max_relative_error = (rates / model.activation_generator.firing_probabilities - 1).abs().max()
    print(f"Maximum relative error of our preset's rates: {max_relative_error:.1e}\n")


def compare_scores(
    model: synthetic.SyntheticModel, directory: Path, rows: int, samples: int, seed: int
) -> None:
    """Score one exported SAE with both libraries, on the same rows."""
    sae = ms.train(directory / "world", "batchtopk", 4096, 25, samples=samples, seed=seed)
    examination = examine(sae, ms.load_world(directory / "world"), rows, seed=seed)
    ours, truth = examination.scores().standard, examination.test.scalars
    batches = (truth.to_scipy()[start : start + BATCH_SIZE] for start in range(0, rows, BATCH_SIZE))
    replay = SimpleNamespace(sample=lambda _: torch.tensor(next(batches).toarray()).to_sparse())
    exported = sae_lens.SAE.load_from_disk(ms.export_sae(sae, directory / "sae"))
    result = synthetic.eval_sae_on_synthetic_data(
        exported, model.feature_dict, replay, rows, BATCH_SIZE
    )
    theirs = {
        "l0": result.sae_l0,
        "dead_fraction": result.dead_latents / sae.width,
        "shrinkage": result.shrinkage,
        "explained_variance": result.explained_variance,
        "mcc": result.mcc,
        "uniqueness": result.uniqueness,
        "precision": result.classification.precision,
        "recall": result.classification.recall,
        "f1": result.classification.f1_score,
    }
    print(f"BatchTopK after {samples:,} samples, on {rows:,} rows\n")
    table = [(name, f"{ours[name]:.6f}", f"{value:.6f}") for name, value in theirs.items()]
    print_table([("Score", "Ours", "SAELens"), *table])


def run_benchmark(parser, arguments) -> None:
    parser.add_argument("--rows", type=int, default=20 * BATCH_SIZE, help="drawn by SAELens")
    parser.add_argument("--samples", type=int, default=500_000, help="to train on")
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    model = synthetic.SyntheticModel(build_published_config(options.seed))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model.save(directory / "world")
        compare_samplers(model, ms.load_world(directory / "world"), options.rows, options.seed)
        compare_scores(model, directory, options.rows // 2, options.samples, options.seed)
