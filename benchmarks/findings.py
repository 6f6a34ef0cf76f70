"""Generate docs/findings.md and its figures from the study outputs in results/.

The text is in results/findings.md.jinja, which looks up each result that it quotes.
"""

import shutil
from functools import cache
from pathlib import Path

import matplotlib
from jinja2 import Environment, StrictUndefined

from benchmarks import REPOSITORY_ROOT
from benchmarks.tables import format_lines
from manifold_sae.report.figures import STYLE
from manifold_sae.report.study import (
    VERDICTS,
    build_verdict_table,
    format_cell,
    format_level,
    read_findings,
)
from manifold_sae.report.study_figures import draw_panel_figure
from manifold_sae.report.study_scores import describe_score
from manifold_sae.report.table import format_interval, format_value
from manifold_sae.studies.catalogue.registry import STUDIES

RESULTS, PAGE = REPOSITORY_ROOT / "results", REPOSITORY_ROOT / "docs" / "findings.md"
COPIED_FILES = ("study.json", "findings.json", "runs.csv", "curves.csv")
ARCH_STYLE_ORDER = ["batchtopk", "adaptive", "matryoshka", "topk", "grouped", "hierarchical"]


@cache
def load_findings(study):
    findings = read_findings(RESULTS / study)
    if findings["finished"] < findings["runs"]:
        raise SystemExit(
            f"study={study} finished {findings['finished']} of {findings['runs']} runs"
        )
    return findings


class FindingsSection:
    def __init__(self, study, title):
        (self.data,) = (item for item in load_findings(study)["sections"] if item["title"] == title)

    def find_row(self, arch, x=None):
        (row,) = (r for r in self.data["rows"] if r["arch"] == arch and x in (None, r["x"]))
        return row

    def format_mean(self, arch, x, score, digits=2):
        return format_value(self.find_row(arch, x)["estimates"][score]["value"], digits)

    def format_estimate(self, arch, x, score, digits=2):
        """Format the mean with its confidence interval."""
        return format_interval(self.find_row(arch, x)["estimates"][score], digits, "")

    def format_table(self, *scores, only=None):
        """Format all rows as a table, or those whose level is in `only`."""
        rows = [r for r in self.data["rows"] if only is None or r["x"] in only]
        x = [self.data["x"]] * (len({row["x"] for row in rows}) > 1)
        return format_markdown(
            [["", *x, *(describe_score(score).label for score in scores)]]
            + [
                [
                    f"`{r['arch']}`",
                    *(format_level(r["x"]) for _ in x),
                    *(format_cell(r, s) for s in scores),
                ]
                for r in rows
            ]
        )


def format_markdown(rows):
    return "\n".join(format_lines(rows))


def format_verdicts():
    return format_markdown(build_verdict_table(load_findings("predictions")["plan"]))


def count_verdicts(verdict):
    plan = load_findings("predictions")["plan"]
    return sum(VERDICTS[item["outcome"]] == verdict for item in plan["predictions"])


def render_page():
    """Return the page's text, and the panels of each figure."""
    figures = {}

    def add_figure(name, alt_text, *panels):
        figures[name] = [(section.data, score, title) for section, score, title in panels]
        return f"![{alt_text}](findings/{name}.png)"

    environment = Environment(undefined=StrictUndefined, keep_trailing_newline=True)
    template = environment.from_string((RESULTS / "findings.md.jinja").read_text("utf-8"))
    helpers = (FindingsSection, format_verdicts, count_verdicts, add_figure)
    return template.render({item.__name__: item for item in helpers}), figures


def run_benchmark(parser, arguments):
    parser.add_argument("directory", nargs="?", help="study outputs to copy to results/ first")
    directory = parser.parse_args(arguments).directory
    for study in STUDIES if directory else ():
        (RESULTS / study).mkdir(parents=True, exist_ok=True)
        for file in filter(Path.exists, (Path(directory, study, name) for name in COPIED_FILES)):
            shutil.copy(file, RESULTS / study)
    text, figures = render_page()
    PAGE.write_text(text, "utf-8")
    PAGE.with_suffix("").mkdir(exist_ok=True)
    with matplotlib.rc_context(STYLE):
        for name, panels in figures.items():
            draw_panel_figure(panels, ARCH_STYLE_ORDER).savefig(
                PAGE.with_suffix("") / f"{name}.png", dpi=160
            )
