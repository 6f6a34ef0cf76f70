"""Generate the README's figure: two planted manifolds, and two SAEs' reconstructions."""

from pathlib import Path

from matplotlib.figure import Figure

import manifold_sae as ms
from benchmarks import REPOSITORY_ROOT, planted
from benchmarks.background import DEFAULT_DIRECTORY
from manifold_sae.core.palette import BACKDROP, ramp
from manifold_sae.evaluation import examine
from manifold_sae.pipelines.views import build_manifold_views
from manifold_sae.training import TrainSpec

SEED = planted.SEEDS[0]
MANIFOLD_NAMES = ("bent circle", "weekdays")
COLUMNS = (
    ("batchtopk", "own", "BatchTopK:\nits best latent"),
    ("batchtopk", "discovered", "BatchTopK: latents\ngrouped by discover"),
    ("adaptive", "own", "adaptive:\nits own group"),
)


def train_and_score(world, arch):
    examination = examine(planted.build_sae(world, arch, SEED, TrainSpec().lr), world)
    scores = examination.scores(geometry=False)
    return scores.manifolds, build_manifold_views(examination, scores)


def draw_panel(axes, cloud, truth_prefix, views, caption):
    colors = ramp(bool(views[f"{truth_prefix}/cyclic"]))(views[f"{truth_prefix}/colour"].numpy())
    order, true_cloud = cloud[:, 2].argsort(), views[f"{truth_prefix}/cloud"]
    axes.scatter(*true_cloud[:, :2].T, s=7, lw=0, color=BACKDROP)
    axes.scatter(*cloud[order, :2].T, s=6, lw=0, c=colors[order])
    limit = 1.3 * float(true_cloud[:, :2].abs().max())
    axes.set(xlim=(-limit, limit), ylim=(-limit, limit), xticks=[], yticks=[], aspect=1)
    axes.set_frame_on(False)
    axes.set_xlabel(caption, fontsize=9, color="#555", labelpad=2)


def run_benchmark(parser, arguments):
    parser.add_argument("--backgrounds", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR")
    background = planted.open_background("distilgpt2", parser.parse_args(arguments).backgrounds)
    world = ms.plant(background, "strong", SEED)
    results = {arch: train_and_score(world, arch) for arch in ("batchtopk", "adaptive")}
    figure = Figure((10, 3.9), layout="constrained")
    grid = figure.subplots(len(MANIFOLD_NAMES), 1 + len(COLUMNS))
    for row, name in zip(grid, MANIFOLD_NAMES, strict=True):
        index = world.spec.manifold_names.index(name)
        truth_prefix, views = f"manifolds/{index}/truth", results["adaptive"][1]
        draw_panel(row[0], views[f"{truth_prefix}/cloud"], truth_prefix, views, name)
        for axes, (arch, grouping, _) in zip(row[1:], COLUMNS, strict=True):
            entries, views = results[arch]
            entry = entries[index] if grouping == "own" else entries[index][grouping]
            cloud = views[f"manifolds/{index}/{grouping}/cloud"]
            draw_panel(axes, cloud, truth_prefix, views, f"isolation {entry['isolation']:z.2f}")
    for axes, title in zip(
        grid[0], ["planted in distilgpt2", *(column[2] for column in COLUMNS)], strict=True
    ):
        axes.set_title(title, fontsize=10)
    figure.savefig(REPOSITORY_ROOT / "docs" / "picture.png", dpi=130)
