"""Recovery from SIGKILL, SIGINT, a full disk and a concurrent command."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits"),
]

ROOT = Path(__file__).parents[2]
ORPHANED_WORKER_SCRIPT = """
import multiprocessing
from manifold_sae.core.console import defer_interrupt
from manifold_sae.studies import parent_watchdog

reader, writer = multiprocessing.Pipe(duplex=False)
parent_watchdog.start_watchdog(reader)
with defer_interrupt() as interrupt:
    writer.close()
    while not interrupt.wait(0.01):
        pass
    print("saved", flush=True)
print("continued")
"""
SIGINT_DURING_IMPORT_SCRIPT = """
import signal, sys
from manifold_sae.cli import main

def send_sigint(event, arguments):
    if event == "import" and arguments[0] == "numpy.lib" and not sent:
        sent.append(True)
        signal.raise_signal(signal.SIGINT)

sent = []
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(send_sigint)
main()
"""


@pytest.mark.extended
def test_every_command_recovers_from_every_fault(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")  # with it, Transformers prints a line to standard output
    command = [sys.executable, "-m", "benchmarks", "kills", "--kills=7", "--others=1"]
    lines = subprocess.check_output(command, cwd=ROOT).splitlines()
    counts = [json.loads(line) for line in lines]
    assert [count["command"] for count in counts] == ["train", "collect", "embed", "study"]
    for count in counts:
        assert all(count[key] for key in ("kill", "ctrl_c", "full_disk", "concurrent_command"))
        assert count["equal_directories"]


def test_sigint_during_imports_exits_without_traceback(tmp_path):
    command = [sys.executable, "-c", SIGINT_DURING_IMPORT_SCRIPT, "world", "tiny"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 130
    assert result.stderr == "Interrupted. Run the same command again to carry on.\n"


def test_orphaned_worker_saves_and_terminates():
    result = subprocess.run(
        [sys.executable, "-c", ORPHANED_WORKER_SCRIPT], capture_output=True, timeout=120
    )
    assert (result.returncode, result.stdout, result.stderr) == (-signal.SIGTERM, b"saved\n", b"")
