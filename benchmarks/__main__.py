"""Run one benchmark. `python -m benchmarks NAME --help` lists its arguments."""

import argparse
import importlib

BENCHMARKS = {
    "adaptive": "quality and ablations of the adaptive architecture",
    "agreement": "agreement of the sampler and the standard scores with SAELens",
    "attribution": "accuracy of `attribute` against real interventions",
    "background": "build the standard backgrounds of the planted benchmark",
    "baselines": "quality of the other architectures, and of SAELens's",
    "concept_groups": "whether one group holds a concept of GPT-2",
    "device": "training speed on one device, such as a GPU",
    "discovery": "false discoveries, power, replication and cost of `discover`",
    "findings": "generate docs/findings.md from results/",
    "geometry": "controls, accuracy and cost of geometric scores",
    "kills": "recovery from kills, Ctrl-C, a full disk and concurrent commands",
    "language": "discovery, steering, fidelity and transfer on GPT-2",
    "language_corpus": "build the corpus of the language benchmarks",
    "language_outliers": "reported FVU on a model with attention sinks",
    "language_scale": "weight memory of `collect`; streamed against stored training",
    "language_speed": "speed and memory of `collect`",
    "pages": "time and memory of a latent's page on a million stored rows",
    "picture": "generate the README's figure",
    "planted": "every architecture on manifolds planted in real activations",
    "published": "quality on synthsaebench-16k",
    "realistic": "fit of the realistic world to GPT-2, and its distance from GPT-2",
    "registry": "count of the SAEs in SAELens's registry that `saelens://` supports",
    "sentences": "speed, memory and results of sentence decomposition",
    "sentences_corpus": "build the tables of the sentence benchmark",
    "speed": "CPU speed against SAELens and sparsify",
    "speed_table": "CPU time and memory of every command and architecture",
}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:19}{summary}" for name, summary in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="listed below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="of the benchmark")
    options = parser.parse_args(arguments)
    # Import only this module: dependencies differ, and `kills` sets thread counts on import.
    module = importlib.import_module(f"benchmarks.{options.name}")
    benchmark_parser = argparse.ArgumentParser(
        prog=f"{parser.prog} {options.name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.run_benchmark(benchmark_parser, options.arguments)


if __name__ == "__main__":
    main()
