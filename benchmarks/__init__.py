"""The scripts that produce the manual's measurements. Run `python -m benchmarks --help`."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
