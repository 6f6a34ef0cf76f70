"""Tests of each study's summary on random results, against independently computed values."""

import copy
import tomllib
from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import manifold_sae as ms
from manifold_sae.studies import summary
from manifold_sae.studies.catalogue.consistency import LearnedDictionary
from manifold_sae.studies.catalogue.dynamics import find_halfway_progress
from manifold_sae.studies.catalogue.predictions import PLAN
from manifold_sae.studies.catalogue.registry import STUDIES
from manifold_sae.studies.label_free_metrics import STATISTICS
from manifold_sae.studies.sweep import Sweep
from manifold_sae.studies.trial import read_result

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The result of a real run, whose structure the random results copy."""
    world = {"extends": "tiny", "manifolds": [{"shape": "circle", "parent": 0}]}
    sweep = {
        "worlds": {"a": world},
        "archs": ["topk"],
        "seeds": [0],
        "settings": {"samples": 12_000, "batch_size": 256},
        "scoring": {"samples": 1000},
        "extras": ["curves", "fingerprint", "hidden_parents"],
    }
    (entry,) = Sweep.parse(sweep).list_entries()
    directory = tmp_path_factory.mktemp("run")
    entry.trial.execute(directory, None)
    return read_result(directory)


def create_rng(run_key):
    return np.random.default_rng(int(run_key[-16:], 16))


def randomize_numbers(scores, rng):
    keys = [key for key, value in scores.items() if isinstance(value, int | float | None)]
    return scores | {key: rng.uniform(0.1, 0.9) for key in keys if key != "progress"}


def generate_result(template, trial):
    """Return a result in which every score depends on the trial's key."""
    rng, result = create_rng(trial.key), copy.deepcopy(template)
    scores = result["scores"]
    result["spec"]["width"] = getattr(trial.sae, "sae", trial.sae).width
    has_parent_scores = "hidden_parents" in trial.extras
    metrics = {k: v for k, v in result["census"].items() if has_parent_scores or "parent" not in k}
    result["census"] = randomize_numbers(metrics, rng)
    stages = result["curves"] if "curves" in trial.extras else []
    result["curves"] = [randomize_numbers(stage, rng) for stage in stages]
    for part in ("standard", "summary"):
        scores[part] = randomize_numbers(scores[part], rng)
    (manifold,) = scores["manifolds"]
    scores["manifolds"] = []
    for name in ("summand 1", "summand 2", "product 1"):
        best = randomize_numbers(manifold["best_grouping"], rng)
        best["regime"] = str(rng.choice(["tiled", "spanned"]))
        discovered = randomize_numbers(manifold["discovered"], rng)
        fields = {"name": name, "best_grouping": best, "discovered": discovered}
        scores["manifolds"].append(randomize_numbers(manifold, rng) | fields)
    return result


def generate_dictionary(_results, run_key):
    """Return 6 of 10 coordinate axes as latents, in one group of 2 or 3 and singletons."""
    rng = create_rng(run_key)
    groups = (torch.arange(6) - int(rng.integers(1, 3))).clamp(min=0)
    firings = torch.tensor(rng.integers(1, 100, 6))
    return LearnedDictionary(torch.eye(10)[rng.permutation(10)[:6]], groups, firings)


@pytest.fixture
def load_study(template, tmp_path, monkeypatch):
    """Return a function that gives a study's design, entries and run records."""

    def load(name):
        design = STUDIES[name]("quick")
        if design.real:
            np.save(tmp_path / "rows.npy", ms.load_world("tiny").sample(400).x)
            design = design.add_activations({"mine": tmp_path / "rows.npy"})
        entries = design.list_entries()
        results = {entry.trial.key: generate_result(template, entry.trial) for entry in entries}
        monkeypatch.setattr(summary, "read_result", lambda path: copy.deepcopy(results[path.name]))
        monkeypatch.setattr(LearnedDictionary, "from_run", generate_dictionary)
        return design, entries, [flatten_run(each, results[each.trial.key]) for each in entries]

    return load


def flatten_run(entry, result):
    scores = result["scores"]
    labels = entry.labels | {"run": entry.trial.key, "width": result["spec"]["width"]}
    manifolds = [
        each | {f"{k}_{g}": v for g in ("best_grouping", "discovered") for k, v in each[g].items()}
        for each in scores["manifolds"]
    ]
    children = {
        "manifolds": [each | labels for each in manifolds],
        "curves": [stage | labels for stage in result["curves"]],
    }
    values = scores["standard"] | scores["summary"] | result["census"]
    return values | {"measured_l0": values["l0"]} | labels | children


def filter_records(records, **labels):
    """Select by label; a tuple lists the allowed values."""
    allowed = {key: value if type(value) is tuple else (value,) for key, value in labels.items()}
    return [each for each in records if all(each.get(key) in allowed[key] for key in allowed)]


def group_records(records, *keys):
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record.get(key) for key in keys)].append(record)
    return groups


def list_children(runs, key):
    return [child for run in runs for child in run[key]]


def get_values(records, key):
    return np.array([record[key] for record in records if key in record])


def compute_t_interval(values):
    mean, error = np.mean(values), scipy.stats.sem(values)
    return [mean, *(mean + error * scipy.stats.t.ppf([0.025, 0.975], len(values) - 1))]


def fit_exponent(runs, score):
    return np.polyfit(np.log(get_values(runs, "width")), np.log(get_values(runs, score)), 1)[0]


def fit_exponent_records(runs, scores):
    return [
        {"world": world, "arch": arch} | {f"{s}_exponent": fit_exponent(group, s) for s in scores}
        for (world, arch, _), group in group_records(runs, "world", "arch", "seed").items()
    ]


def split_sections(prefix, records, key, x):
    groups = group_records(records, key)
    return {f"{prefix}{value}": (group, x) for (value,), group in groups.items()}


def compute_distances(run, reference):
    def stack_statistics(runs):
        return np.array([[each[name] for name in STATISTICS] for each in runs])

    point, scale = stack_statistics([run])[0], stack_statistics(reference).std(0, ddof=1)
    return {
        world: np.sqrt(np.mean(((point - stack_statistics(group).mean(0)) / scale) ** 2))
        for (world,), group in group_records(reference, "world").items()
    }


# Each of these returns, by section title, the records that the section averages and their x key.


def derive_ablations(runs):
    return split_sections("", runs, "part", "world")


def derive_leaderboard(runs):
    return split_sections("", runs, "world", "l0")


def derive_consistency(runs):
    pairs = []
    for (part, arch), group in group_records(runs, "part", "arch").items():
        dictionaries = [generate_dictionary(None, run["run"]) for run in group]
        for a, b in zip(dictionaries, dictionaries[1:] + dictionaries[:1], strict=True):
            is_shared = torch.isin(a.decoder.argmax(1), b.decoder.argmax(1))
            scores = {
                "shared_firings": float(a.firings[is_shared].sum() / a.firings.sum()),
                "shared_sizes": float(torch.equal(a.groups, b.groups)),
            }
            pairs.append({"part": part, "arch": arch} | scores)
    by_manifold = split_sections("By manifold: ", list_children(runs, "manifolds"), "part", "name")
    return {"Scores": (runs, "part"), "Agreement between runs": (pairs, "part")} | by_manifold


def derive_dynamics(runs):
    synthetic = filter_records(runs, part="world")
    halfway = [
        {"arch": run["arch"]}
        | {
            f"{score}_halfway": find_halfway_progress(pd.DataFrame(run["curves"]), score)
            for score in ("frequent_f1", "rare_f1", "recovery_best_grouping", "recovery")
        }
        for run in synthetic
    ]
    stages = list_children(synthetic, "curves")
    return {
        "Emergence": (stages, "progress"),
        "Halfway": (halfway, None),
        "Splitting, absorption and dead latents": (stages, "progress"),
    } | split_sections("Without labels: ", list_children(runs, "curves"), "world", "progress")


def derive_scaling(runs):
    widths = filter_records(runs, part=("widths", "activations"))
    many = filter_records(runs, part="many manifolds")
    law = fit_exponent_records(many, ["manifolds_found"])
    for fit in fit_exponent_records(filter_records(runs, part="one manifold"), ["fvu"]):
        beta = -fit["fvu_exponent"]
        law.append(fit | {"beta": beta, "predicted_exponent": min(1, (1 + beta) / 2)})
    fits = fit_exponent_records(widths, ["fvu", "features_found", "latents_in_span"])
    return (
        split_sections("By width: ", widths, "world", "width")
        | split_sections("Tiling: ", many, "world", "width")
        | {"Exponents": (fits, "world"), "The tiling law": (law, "world")}
    )


def derive_hypotheses(runs):
    worlds = filter_records(runs, part=("worlds", "parents"))
    real = filter_records(runs, part="activations")
    compositions = [
        {"arch": run["arch"], "composition": kind}
        | {
            score: np.mean([m[score] for m in run["manifolds"] if m["name"].startswith(kind)])
            for score in ("recovery", "recovery_best_grouping", "latents_best_grouping")
        }
        for run in filter_records(runs, world="compositional")
        for kind in ("summand", "product")
    ]
    classifications, resemblances = [], []
    for run in filter_records(worlds, arch=("batchtopk", "grouped", "adaptive")):
        peers = filter_records(worlds, arch=run["arch"])
        distances = compute_distances(run, [p for p in peers if p["seed"] != run["seed"]])
        is_correct = min(distances, key=distances.get) == run["world"]
        classifications.append({"arch": run["arch"], "named_rightly": is_correct})
        if filter_records(real, arch=run["arch"]):
            distance = distances[run["world"]]
            resemblances.append({"arch": run["arch"], "to": "yardstick", "distance": distance})
    for run in real:
        distances = compute_distances(run, filter_records(worlds, arch=run["arch"]))
        resemblances += [
            {"arch": run["arch"], "to": world, "distance": distance}
            for world, distance in distances.items()
        ]
    compared = filter_records(worlds + real, arch=("batchtopk", "adaptive"))
    return {
        "Worlds": (worlds, "world"),
        "Superposition": (filter_records(runs, part="superposition"), "world.superposition"),
        "A missed parent": (filter_records(runs, part="parents"), None),
        "Composition": (compositions, "composition"),
        "Statistics without labels": (compared, "world"),
        "Telling the worlds apart": (classifications, None),
        "Which world mine resembles": (resemblances, "to"),
    }


def derive_predictions(runs):
    shapes, widths = filter_records(runs, part="shapes"), filter_records(runs, part="widths")
    by_width = split_sections("By width: ", widths, "world", "width")
    return {"Own groups": (shapes, None), "Best grouping": (shapes, None)} | by_width


def derive_measures(runs):
    """Return the value of each prediction's measure, from the `runs` of one seed."""
    standard, parametric, aware = (
        filter_records(runs, part="shapes", arch=arch)[0]
        for arch in ("batchtopk", "parametric", "adaptive")
    )
    linear, mixed, superposed = (
        filter_records(runs, part="widths", world=world)
        for world in ("without manifolds", "with manifolds", "superposed")
    )
    measures = {}
    for role, run, suffix in (("standard", standard, "_best_grouping"), ("aware", aware, "")):
        measures |= {f"{role}.{score}": run[score] for score in ("mcc", "dead_fraction")}
        for score in ("alignment", "topology", "latents_per_manifold"):
            measures[f"{role}.{score}"] = run[score + suffix]
        errors = get_values(run["manifolds"], f"curvature_error{suffix}")
        measures[f"{role}.curvature_error"] = errors.mean()
    (baseline,) = filter_records(linear, width=standard["width"])
    for score in ("mcc", "dead_fraction", "latents_per_scalar"):
        measures[f"linear.{score}"] = baseline[score]
    for role, arch in (("standard", "batchtopk"), ("hierarchical", "hierarchical")):
        (run,) = filter_records(runs, part="parents", arch=arch)
        ratio = run["recovery_parent_hidden"] / run["recovery_parent_seen"]
        measures[f"{role}.recovery_kept_without_parent"] = ratio
    real, synthetic = (filter_records(runs, part=part)[0] for part in ("activations", "world"))
    for score in ("dead_fraction", "alike_share"):
        gaps = get_values(real["curves"], score) - get_values(synthetic["curves"], score)
        measures[f"real.{score}_gap"] = abs(gaps).max()
    linear_exponent, alignment = fit_exponent(linear, "mcc"), "alignment_best_grouping"
    regimes = get_values(standard["manifolds"], "regime_best_grouping")
    return measures | {
        "linear.mcc_exponent": linear_exponent,
        "standard.mcc_exponent_less_linear": fit_exponent(mixed, "mcc") - linear_exponent,
        "superposed.features_found_exponent": fit_exponent(superposed, "features_found"),
        "standard.circles_tiled": np.mean(regimes == "tiled"),
        "parametric.alignment_over_standard": parametric[alignment] / standard[alignment],
    }


@pytest.mark.parametrize("name", STUDIES)
def test_summary_estimates_match_recomputed_values(name, load_study, tmp_path):
    design, entries, runs = load_study(name)
    sections = list(design.summarize(summary.StudyResults.from_entries(tmp_path, entries)))
    expected_sections = globals()[f"derive_{name}"](runs)
    assert sorted(section.title for section in sections) == sorted(expected_sections)
    for section in sections:
        records, x = expected_sections[section.title]
        groups = group_records(records, "arch", x)
        assert section.scores
        assert sorted((row["arch"], row["x"]) for row in section.rows) == sorted(groups)
        for row, score in product(section.rows, section.scores):
            estimate = row["estimates"][score]
            values = get_values(groups[row["arch"], row["x"]], score)
            assert estimate["n"] == len(values)
            if not len(values):
                continue
            if score == "named_rightly":
                interval = scipy.stats.binomtest(values.sum(), len(values)).proportion_ci()
                expected = [values.mean(), *interval]
            else:
                expected = compute_t_interval(values)
            actual = [estimate[key] for key in ("value", "low", "high")]
            assert actual == pytest.approx(expected), (section.title, row["arch"], row["x"], score)


def test_prediction_estimates_match_recomputed_values(load_study, tmp_path):
    design, entries, runs = load_study("predictions")
    verdicts = design.judge(summary.StudyResults.from_entries(tmp_path, entries))["predictions"]
    by_seed = [derive_measures(group) for group in group_records(runs, "seed").values()]
    claims = tomllib.loads(PLAN.read_text("utf-8"))["predictions"]
    for claim, verdict in zip(claims, verdicts, strict=True):
        expected = compute_t_interval(get_values(by_seed, claim["measure"]))
        assert list(verdict["values"][0][:3]) == pytest.approx(expected), claim["measure"]


@pytest.mark.parametrize("name", ["hypotheses", "dynamics", "scaling", "predictions"])
def test_summary_accepts_any_subset_of_finished_runs(name, load_study, tmp_path):
    design, entries, _ = load_study(name)
    results = summary.StudyResults.from_entries(tmp_path, entries)
    all_titles = {section.title for section in design.summarize(results) if section.scores}
    assert len(all_titles) >= 4
    for part, run_count in product(design.sweeps, (1, None)):
        subset = [entry for entry in entries if entry.labels["part"] == part][:run_count]
        results = summary.StudyResults.from_entries(tmp_path, subset)
        assert {each.title for each in design.summarize(results) if each.scores} <= all_titles
        assert design.judge is None or design.judge(results)["predictions"]


def build_paired_runs():
    """Return runs whose seeds vary far more than the architectures. One run of `b` is missing."""
    rng = np.random.default_rng(0)
    offsets = rng.normal(size=5)
    runs = [
        {"arch": arch, "l0": l0, "seed": seed, "recovery": offsets[seed] + rng.normal(shift, 0.01)}
        for l0, (arch, shift), seed in product((4, 8), {"a": 0, "b": 0.1}.items(), range(5))
    ]
    supplied = {"arch": "supplied", "l0": 4, "recovery": 0.5}
    return pd.DataFrame([*runs[:5], *runs[:5:-1], supplied])


def test_differences_match_a_paired_t_test_on_common_seeds():
    runs = build_paired_runs()
    section = summary.summarize_scores(runs, "Scores", "l0")
    table = summary.tabulate_differences([section])
    assert table[["at", "n"]].values.tolist() == [[4, 4], [8, 5]]
    for row in table.itertuples():
        pairs = runs[runs["l0"] == row.at].pivot(index="seed", columns="arch", values="recovery")
        pairs = pairs[[row.arch, row.baseline]].dropna()
        expected = scipy.stats.ttest_rel(pairs[row.arch], pairs[row.baseline])
        assert (row.low, row.high) == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(
    "change", [lambda runs: runs.drop(columns="seed"), lambda r: r.assign(l0=4)]
)
def test_differences_require_one_run_per_seed(change):
    section = summary.summarize_scores(change(build_paired_runs()), "Scores", "l0")
    assert section.differences == []
    assert "baseline" in summary.tabulate_differences([section])
