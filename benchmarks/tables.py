"""Markdown tables, and the command line of a benchmark that prints them.

A table is a generator function `tabulate_NAME` that yields a header and then rows.
"""

from statistics import fmean, stdev

from scipy import stats

from benchmarks.store import MeasurementStore


def format_mean(values, sign="", digits=3):
    """Format the mean of `values`, with its 95% Student interval if there are several."""
    mean, count = f"{fmean(values):{sign}.{digits}f}", len(values)
    if count == 1:
        return mean
    return f"{mean} ± {stats.t.ppf(0.975, count - 1) * stdev(values) / count**0.5:.{digits}f}"


def format_means(runs, names):
    return [format_mean([run[name] for run in runs]) if name in runs[0] else "" for name in names]


def format_lines(rows):
    """Yield the Markdown lines of `rows`, whose first is the header. Floats get two decimals."""
    for index, row in enumerate(rows):
        cells = (f"{cell:z.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        yield f"| {' | '.join(cells)} |"
        if index == 0:
            yield "|---" * len(row) + "|"


def print_table(rows):
    for line in format_lines(rows):
        print(line, flush=True)
    print()


def print_tables(tables, parser, arguments, store_name=None):
    """Parse the command line and print the requested tables, by default all.

    Args:
        tables: The table functions. Each receives the benchmark's own options by keyword.
        parser: An argument parser that has the benchmark's own options.
        arguments: The command line after the benchmark's name.
        store_name: If given, each table also receives the `store` of that name.
    """
    by_name = {table.__name__.removeprefix("tabulate_"): table for table in tables}
    parser.add_argument("tables", nargs="*", help=f"any of: {' '.join(by_name)}; default: all")
    if store_name:
        modes = parser.add_mutually_exclusive_group()
        for mode, summary in {
            "resume": "reuse the measurements of the current commit",
            "missing": "reuse the latest measurements of any commit, and measure the rest",
            "stored": "print the latest stored measurements without measuring",
        }.items():
            modes.add_argument(
                f"--{mode}", dest="mode", action="store_const", const=mode, help=summary
            )
    options = vars(parser.parse_intermixed_args(arguments))
    names = options.pop("tables") or by_name
    if unknown_names := [name for name in names if name not in by_name]:
        parser.error(f"unknown tables={unknown_names}; expected any of: {' '.join(by_name)}")
    if store_name:
        store = options["store"] = MeasurementStore(store_name, options.pop("mode") or "measure")
    for name in names:
        print(f"{name}: {by_name[name].__doc__}\n")
        print_table(by_name[name](**options))
        if store_name:
            print(f"Commits: {', '.join(sorted(store.used_commits))}\n")
            store.used_commits.clear()
