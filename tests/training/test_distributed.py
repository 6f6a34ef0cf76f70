import json
import os
import socket
import subprocess
import sys

import pytest
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.training import read_metrics

pytestmark = pytest.mark.slow

ARCHS = ("batchtopk", "adaptive")
SETTINGS = {"samples": 12_800, "batch_size": 256, "precision": "float32", "device": "cpu"}
SCRIPT = """
import json, os, signal, sys
from pathlib import Path
import manifold_sae as ms

directory, settings, rank = Path(sys.argv[1]), json.loads(sys.argv[2]), int(os.environ["RANK"])

def send_sigint(trainer, line):
    if line["step"] == 21 and rank == 1:  # rank 0 must also stop and write a checkpoint
        signal.raise_signal(signal.SIGINT)

for arch in sys.argv[3:]:
    try:
        ms.train("tiny", arch, out=directory / arch, observer=send_sigint, **settings)
    except KeyboardInterrupt:
        assert rank or (directory / arch / "checkpoint.safetensors").exists()
        ms.train("tiny", arch, out=directory / arch, log="tensorboard", **settings)
    finished = ms.train("tiny", arch, out=directory / arch, **settings)
    finished.save(directory / f"{arch}-{rank}")
for invalid in ({"seed": rank}, {"batch_size": 255}):
    try:
        ms.train("tiny", **settings | invalid)
    except ms.UserError as error:
        with (directory / f"errors-{rank}").open("a") as log:
            print(error, file=log)
"""


@pytest.fixture(scope="module")
def distributed_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    (directory / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [
        sys.executable,
        *launch.split(),
        directory / "script.py",
        directory,
        json.dumps(SETTINGS),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "NUMBA_NUM_THREADS": "1"}
    subprocess.run([*command, *ARCHS], env=os.environ | loopback, check=True, timeout=300)
    return directory


def remove_basis(sae):
    """Return the state dict in input coordinates, since close eigenvalues leave axes arbitrary."""
    state = sae.state_dict()
    if "whitening" in state:
        state |= {name: state[name] @ sae.whitening.T for name in ("whitening", "encoder")}
    return state


@pytest.mark.parametrize("arch", ARCHS)
def test_two_processes_match_single_process(distributed_runs, arch, tmp_path, assert_same_weights):
    single = ms.train("tiny", arch, out=tmp_path, progress=False, **SETTINGS)
    distributed = ms.load_sae(distributed_runs / arch)
    assert_close(remove_basis(distributed), remove_basis(single), rtol=1e-3, atol=1e-3)
    for actual, expected in zip(
        read_metrics(distributed_runs / arch), read_metrics(tmp_path), strict=True
    ):
        assert actual == pytest.approx(expected, rel=1e-3)
    for rank in (0, 1):
        assert_same_weights(ms.load_sae(distributed_runs / f"{arch}-{rank}"), distributed)


def test_only_main_process_logs(distributed_runs):
    assert len(list(distributed_runs.rglob("events.out.tfevents.*"))) == len(ARCHS)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_process_rejects_invalid_settings(distributed_runs, rank):
    mismatch_error, batch_size_error = (
        (distributed_runs / f"errors-{rank}").read_text().splitlines()
    )
    assert "data or settings differ" in mismatch_error
    assert "batch_size=255 is not divisible by world_size=2" in batch_size_error
