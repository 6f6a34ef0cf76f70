"""A job that exceeds an input or memory limit is rejected quickly; other jobs use bounded memory.

The jobs run in a child process, each with 600 MB and a CPU time limit.
"""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.lib import format as npy

import manifold_sae as ms
from manifold_sae.core import resources

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the resource limits are Linux-specific"
)

OUT_OF_MEMORY = "of memory, and ulimit -d leaves"
TOO_DEEP = "nested deeper than the limit of 64 levels"
SHAPE = "d = 64\n[[manifolds]]\nshape = "


def format_nested_product(levels):
    return "{kind = 'product', factors = ['circle', " * levels + "'circle'" + "]}" * levels


WORLDS = {
    "lists": ("d = " + "[" * 100_000, TOO_DEEP),
    "keys": ("a." * 500_000 + "a = 1", TOO_DEEP),
    "products": (SHAPE + format_nested_product(30), TOO_DEEP),
    "long": ("# " + "x" * 2**22, "longer than the limit"),
    "d": ("d = 65537\nscalars.count = 1", "65536"),
    "directions": ("d = 65536\nscalars.count = 1000000", "limit of 2³¹"),
    "sphere": (SHAPE + "{kind = 'sphere', dim = 1000000000}", "1024"),
    "simplex": (SHAPE + "{kind = 'simplex', vertices = 100000}", "1024"),
    "factors": (SHAPE + f"{{kind = 'product', factors = {['circle'] * 65}}}", "at most 64"),
    "manifolds": ("d = 8\n" + "[[manifolds]]\nshape = 'circle'\n" * 10_001, "at most 10000"),
    "steps": ("extends = 'tiny'\northogonalisation.steps = 100001", "100000"),
    "noise": ("extends = 'tiny'\nnoise = 1e39", "1000000000000"),
    "large": ("d = 4096\nscalars.count = 100000", OUT_OF_MEMORY),
    "copula": (
        "d = 2\nscalars.count = 100000\ncorrelation = {rank = 4096, scale = 1}",
        OUT_OF_MEMORY,
    ),
    "gram": ("d = 65536\nscalars.count = 2\northogonalisation = {}", OUT_OF_MEMORY),
    "apart": ("d = 64\nscalars.count = 20000\nsuperposition = 0.001", OUT_OF_MEMORY),
}
REJECTED_JOBS = {f"msae world {name}.toml": cause for name, (_, cause) in WORLDS.items()} | {
    "msae train tiny --width 10000000": OUT_OF_MEMORY,
    "msae train tiny --batch-size 16000000": OUT_OF_MEMORY,
    "msae train tiny --samples 100000000000000": "10000000000000",
    "msae train tiny --set sizes=" + "[" * 100 + "]" * 100: TOO_DEEP,
    "msae train transposed.npy": "may be transposed",
    "msae train zeros.npz": OUT_OF_MEMORY,
    "msae eval sae tiny --samples 20000000": OUT_OF_MEMORY,
    "msae discover sae tiny --samples 100000000000": OUT_OF_MEMORY,
    "msae eval huge tiny": OUT_OF_MEMORY,
    "msae eval deep tiny": "nested",
    "msae decompose sae large.npy": OUT_OF_MEMORY,
    "msae embed large.csv": OUT_OF_MEMORY,
    "msae embed wide.csv": "limit of 4,096 columns",
    "msae embed keys.jsonl": "limit of 4,096 columns",
    "msae embed deep.jsonl": TOO_DEEP,
    "msae embed sentence.txt": "limit of 1,048,576 characters",
    "list(DocumentReader('deep.jsonl'))": TOO_DEEP,
    "list(DocumentReader('line.jsonl'))": "limit of 67,108,864 characters",
    "ms.load_world('tiny').sample(10**8)": OUT_OF_MEMORY,
    "ms.Codes.concatenate([build_wide_sae().encode(np.eye(4))] * 2500).to_dense()": OUT_OF_MEMORY,
}
ACCEPTED_JOBS = [
    "msae train large.npy --arch topk --samples 20000 --out large",
    "msae eval sae large.npy",
    "msae world nested.toml --out nested",
    "msae sample nested -n 10",
    "msae sample fixed_active.toml -n 4000",
]
WIDE = "build_wide_sae().encode(torch.randn(100_000, 4)).shape"
SPHERE = "homology(torch.nn.functional.normalize(torch.randn(20_000, 3))).betti"


def write_inputs():
    texts = {f"{name}.toml": text for name, (text, _) in WORLDS.items()} | {
        "nested.toml": SHAPE + format_nested_product(29),
        "fixed_active.toml": "d = 8\nscalars.count = 50000\nactive = 4",
        "wide.csv": ",".join(f"c{n}" for n in range(4097)),
        "keys.jsonl": "".join(f'{{"{n}": 1}}\n' for n in range(100_000)),
        "deep.jsonl": '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}",
        "sentence.txt": "word " * 2**18,
        "line.jsonl": "x" * (2**26 + 1),
        "deep/sae.json": '{"a": ' * 100_000,
        "huge/sae.json": json.dumps(
            {"format": "manifold-sae/sae", "version": 1}
            | {"spec": {"arch": "topk", "d_in": 48, "width": 10**7, "l0": 4}}
        ),
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    # These are sparse files, so the unwritten parts use no disk space.
    with Path("large.csv").open("wb") as file:
        file.truncate(10**9)
    npy.open_memmap("transposed.npy", "w+", "f2", (48, 10**6))
    large = npy.open_memmap("large.npy", "w+", "f2", (10**7, 48))
    large[:100_000] = np.random.default_rng(0).normal(size=(100_000, 48))
    with (
        zipfile.ZipFile("zeros.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as file,
    ):
        npy.write_array_header_1_0(
            file, {"descr": "u1", "fortran_order": False, "shape": (700, 10**6)}
        )
        file.writelines([bytes(10**6)] * 700)


def run_jobs(directory, jobs):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_inputs()
        child = [sys.executable, str(Path(__file__).with_name("capped.py"))]
        process = subprocess.run(child, input=json.dumps(jobs), text=True, capture_output=True)
    assert process.returncode == 0, process.stderr
    return dict(map(json.loads, process.stdout.splitlines()))


@pytest.fixture(scope="module")
def rejections(tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("rejected"), dict.fromkeys(REJECTED_JOBS, 5))


@pytest.fixture(scope="module")
def job_results(tmp_path_factory):
    jobs = dict.fromkeys([*ACCEPTED_JOBS, WIDE, SPHERE], 120)
    return run_jobs(tmp_path_factory.mktemp("accepted"), jobs)


@pytest.mark.parametrize("job", REJECTED_JOBS, ids=lambda job: job[:45])
@pytest.mark.slow
def test_job_over_limit_is_rejected_within_five_seconds(rejections, job):
    assert rejections[job].startswith(("exit 2: ", "UserError: ")), rejections[job]
    assert REJECTED_JOBS[job] in rejections[job]


@pytest.mark.parametrize("job", ACCEPTED_JOBS)
@pytest.mark.extended
def test_large_job_runs_within_memory_limit(job_results, job):
    assert job_results[job].startswith("exit 0"), job_results[job]


@pytest.mark.pitfall("wide codes")
@pytest.mark.extended
def test_encoding_100k_rows_to_65k_latents_fits_memory_limit(job_results):
    assert job_results[WIDE] == "returned (100000, 65536)"


@pytest.mark.pitfall("homology")
@pytest.mark.extended
def test_homology_of_20k_point_sphere_fits_memory_limit(job_results):
    assert job_results[SPHERE] == "returned (1, 0, 1)"


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/job/step", {"job/memory.max": 10**9, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_require_memory_respects_cgroup_limit(tmp_path, monkeypatch, membership, limits):
    for name, text in (limits | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "self")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    with pytest.raises(ms.UserError, match=r"needs at least 1,001 MB .* \(its cgroup\) leaves"):
        resources.require_memory(1001 * 10**6, "this job")


def test_require_memory_respects_address_space_limit():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**9, before[1]))
    try:
        resources.require_memory(10**8, "this job")
        with pytest.raises(ms.UserError, match="ulimit -v leaves"):
            resources.require_memory(2 * 10**9, "this job")
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def test_fixed_active_sampling_is_independent_of_chunk_size(monkeypatch):
    world = ms.load_world({"d": 8, "scalars": {"count": 50}, "active": 4})
    expected = world.sample(100).x
    monkeypatch.setattr("manifold_sae.worlds.world._PRIORITY_CHUNK_SIZE", 7 * 50)
    assert world.sample(100).x.equal(expected)
