"""Count the SAEs in the installed SAELens's registry by loader and support. Downloads nothing."""

from collections import Counter

from manifold_sae.interop.pretrained import find_unsupported_architecture, get_releases


def run_benchmark(parser, arguments):
    parser.parse_args(arguments)
    counts, totals = Counter(), Counter()
    for release in get_releases().values():
        architecture = find_unsupported_architecture(release)
        status = f"unsupported: {architecture}" if architecture else "supported"
        counts[status, release.conversion_func or "sae_lens"] += len(release.saes_map)
        totals[status] += len(release.saes_map)
    for (status, loader), count in sorted(counts.items()):
        print(f"{status:25}{loader:28}{count:7,}")
    print()
    for status, count in totals.items():
        print(f"{status:53}{count:7,} of {totals.total():,}")
