"""Inject faults into `train`, `collect`, `embed` and `study` at random times, and check recovery.

The `--kills` are divided among the commands. Each also gets `--others` Ctrl-C and full-disk faults,
and one concurrent command on its output directory, and is rerun after each fault. Finished work
must be neither lost nor repeated, no traceback may appear, and every directory must end
byte-identical to that of an uninterrupted run.

Commands are forked after all imports, and save many times per second, so that faults occur during
computation and during writes. Without `--disk`, a file size limit simulates a full disk.
Linux only.
"""

import os

os.environ |= {
    "OMP_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "NUMBA_THREADING_LAYER": "workqueue",  # OpenMP does not survive a fork
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
}

import json
import multiprocessing
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import psutil
import torch
import transformers
import typer
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import manifold_sae.report
import manifold_sae.studies.engine  # noqa: F401
from manifold_sae.cli.app import app
from manifold_sae.cli.options import import_modules
from manifold_sae.language import collection
from manifold_sae.sentences import embedding
from manifold_sae.sources import shards
from manifold_sae.training import read_metrics

COMMANDS = {
    "train": "train tiny --samples 40000 --batch-size 256",
    "collect": "collect text.txt --model llama --layer 1",
    "embed": "embed text.txt --model encoder",
    "study": "study sweep.toml --workers 1 --import frequent_saves.py",
}
SWEEP = """
worlds = ["tiny"]
archs = ["batchtopk", "grouped", "jumprelu"]
seeds = [0, 1]
settings = { samples = 12800, batch_size = 256 }
scoring = { samples = 2000 }
"""
FREQUENT_SAVES = """
import multiprocessing, os, pathlib, time
from manifold_sae.training import export, train

train.__kwdefaults__["checkpoint_seconds"] = 0.05
# Otherwise checkpoints would take most of the time.
export._MAX_CALIBRATION_ROWS = min(export._MAX_CALIBRATION_ROWS, 512)
os.fsync = lambda _: time.sleep(0.01)  # a slow disk, so that more faults occur in writes
if "Loky" in multiprocessing.current_process().name:
    pathlib.Path("worker-is-ready").touch()
"""
READY_FILE = Path("worker-is-ready")
MSAE = typer.main.get_command(app)
MAX_DISK_BYTES = 2**28
TIMEOUT_SECONDS = 300


def write_inputs() -> None:
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat ran on a mat".split()  # noqa: SIM905
    rng = random.Random(0)
    lines = (" ".join(rng.choices(words[5:], k=rng.randint(2, 14))) for _ in range(1500))
    for name, text in {
        "text.txt": "\n".join(lines),
        "sweep.toml": SWEEP,
        "frequent_saves.py": FREQUENT_SAVES,
    }.items():
        Path(name).write_text(text)
    import_modules(["frequent_saves.py"])
    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    for name, network in {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)),
        "bert": transformers.BertModel(transformers.BertConfig(**sizes)),
    }.items():
        network.save_pretrained(name)
        transformers.BertTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(name)
    SentenceTransformer("bert", device="cpu").save("encoder", create_model_card=False)
    # Each constant is read as well as set, so that a stale name raises AttributeError.
    collection._SORT_BUFFER_TOKENS = min(collection._SORT_BUFFER_TOKENS, 400)
    embedding._CHUNK_SIZE = min(embedding._CHUNK_SIZE, 50)
    shards._FLUSH_INTERVAL_SECONDS = min(shards._FLUSH_INTERVAL_SECONDS, 0)


def build_arguments(name: str, output_directory: Path) -> list[str]:
    return [*COMMANDS[name].split(), "--out", str(output_directory)]


class CommandProcess:
    """An `msae` process in its own process group, as a shell starts it."""

    def __init__(self, name: str, output_directory: Path) -> None:
        READY_FILE.unlink(missing_ok=True)
        self.start_time = time.time()
        self.output, write_fd = os.pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(
            target=self._run_command, args=(build_arguments(name, output_directory), write_fd)
        )
        self.process.start()
        os.close(write_fd)
        os.read(self.output, 1)

    @staticmethod
    def _run_command(words: list[str], output: int) -> None:
        os.setsid()
        # Under a limit on the size of files, Python 3.11 would leave truncated bytecode.
        sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
        for stream in (1, 2):
            os.dup2(output, stream)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            os.write(output, b"\n")
            MSAE.main(words)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait_for_worker(self) -> None:
        while not READY_FILE.exists() and self.process.is_alive():
            time.sleep(0.01)

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_for_exit(self) -> tuple[int | None, str]:
        """Return the exit code and the output, after the workers have exited too."""
        signal.signal(signal.SIGALRM, self._handle_timeout)
        signal.alarm(TIMEOUT_SECONDS)
        with os.fdopen(self.output, errors="replace") as pipe:
            text = pipe.read()
        self.process.join()
        signal.alarm(0)
        return self.process.exitcode, text

    def _handle_timeout(self, *_: object) -> None:
        self.signal_group(signal.SIGKILL)
        raise TimeoutError(
            f"pid={self.process.pid} or a worker exceeded timeout={TIMEOUT_SECONDS} s"
        )


def list_finished_work(output_directory: Path) -> set[object]:
    """Return the saved steps, and the final files with their modification times."""
    work: set[object] = set()
    for run in (record.parent for record in output_directory.rglob("run.json")):
        work |= {(run, step) for step in range(count_saved_steps(run))}
    final = list(output_directory.rglob("result.json"))
    if (output_directory / "manifest.json").exists():
        shard_count = len(shards.Manifest.from_directory(output_directory).rows)
        final += sorted(output_directory.glob("shard-*"))[:shard_count]
    return work | {(path, path.stat().st_mtime_ns) for path in final}


def count_saved_steps(run: Path) -> int:
    if (run / "checkpoint.safetensors").exists():
        return int(load_file(run / "checkpoint.safetensors")["step"])
    return count_logged_steps(run) if (run / "sae.json").exists() else 0


def count_logged_steps(run: Path) -> int:
    return max((line["step"] for line in read_metrics(run)), default=0)


def read_contents(output_directory: Path) -> dict[Path, bytes]:
    files = (
        p for p in output_directory.rglob("*") if p.is_file() and p.name not in (".lock", ".trial")
    )
    return {
        p.relative_to(output_directory): re.sub(rb'"cpu_seconds": .*', b"", p.read_bytes())
        for p in files
    }


class FaultInjector:
    """Faults for one command. Each `inject_` method returns whether the command was running."""

    def __init__(self, name: str, disk: Path | None, rng: random.Random) -> None:
        self.name, self.disk, self.rng = name, disk, rng
        self.output_directory = Path(tempfile.mkdtemp(dir=disk or ".")).resolve() / name
        self.counts: Counter[str] = Counter()
        self.finished_work: set[object] = set()
        if name != "study":  # for the imports and kernels that come with the first use
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                MSAE.main(build_arguments(name, self.output_directory), standalone_mode=False)
            shutil.rmtree(self.output_directory)
        command = CommandProcess(name, self.output_directory)
        if name == "study":
            command.wait_for_worker()
        start_time = time.monotonic()
        exit_code, text = command.wait_for_exit()
        assert exit_code == 0, text
        self.seconds = time.monotonic() - start_time
        self.expected_contents = read_contents(self.output_directory)
        shutil.rmtree(self.output_directory)

    def run_fault(self, fault: str) -> None:
        was_running = False
        while not was_running:
            command = CommandProcess(self.name, self.output_directory)
            # A worker takes longer to start than to work, and faults should occur in both.
            if self.name == "study" and (fault == "full_disk" or self.rng.random() < 0.8):
                command.wait_for_worker()
            command.process.join(self.rng.uniform(0, 0.6 * self.seconds))
            was_running = getattr(self, f"inject_{fault}")(command)
            work = list_finished_work(self.output_directory)
            assert self.finished_work <= work, f"{fault} lost {self.finished_work - work}"
            self.finished_work = work
            if command.process.exitcode == 0:
                self.check_contents()
        self.counts[fault] += 1

    def check_contents(self) -> None:
        actual = read_contents(self.output_directory)
        names = actual.keys() | self.expected_contents.keys()
        different_files = [
            str(name) for name in names if actual.get(name) != self.expected_contents.get(name)
        ]
        assert not different_files, (
            f"{self.name} differs from an uninterrupted run in {different_files}"
        )
        self.counts["equal_directories"] += 1
        self.finished_work = set()
        shutil.rmtree(self.output_directory)

    def inject_kill(self, command: CommandProcess) -> bool:
        if self.rng.random() < 0.5:
            command.signal_group(signal.SIGKILL)
        else:
            command.process.kill()  # orphans a study's worker
        exit_code, text = command.wait_for_exit()
        assert exit_code in (0, -signal.SIGKILL), text
        self.counts["kills_in_a_write"] += any(self.output_directory.rglob("*.partial"))
        return exit_code != 0

    def inject_ctrl_c(self, command: CommandProcess) -> bool:
        command.signal_group(signal.SIGINT)
        exit_code, text = command.wait_for_exit()
        check_exit(exit_code, text, 130, "")
        for log in self.output_directory.rglob("metrics.jsonl"):
            # An earlier kill may have left a log ahead of its checkpoint.
            if log.stat().st_mtime > command.start_time:
                assert count_saved_steps(log.parent) >= count_logged_steps(log.parent), (
                    f"{log} was not saved"
                )
        return exit_code != 0

    def inject_full_disk(self, command: CommandProcess) -> bool:
        if self.disk:
            with tempfile.TemporaryFile(dir=self.disk, buffering=0) as filler_file:
                with suppress(OSError):
                    while True:
                        filler_file.write(bytes(2**20))
                exit_code, text = command.wait_for_exit()
        else:
            limit = self.rng.randrange(2000)
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(command.process.pid)
                for process in (parent, *parent.children()):
                    process.rlimit(resource.RLIMIT_FSIZE, (limit, limit))
            exit_code, text = command.wait_for_exit()
        check_exit(
            exit_code, text, 2, rf"Error: {re.escape(str(self.output_directory))}.*Make room"
        )
        return exit_code != 0

    def inject_concurrent_command(self, command: CommandProcess) -> bool:
        was_running = command.process.is_alive()
        second = CommandProcess(self.name, self.output_directory)
        results = [command.wait_for_exit(), second.wait_for_exit()]
        for exit_code, text in results:
            check_exit(exit_code, text, 2, "Error: another command is writing")
        assert any(exit_code == 0 for exit_code, _ in results)
        if command.process.exitcode:
            self.check_contents()
        return was_running


def check_exit(exit_code: int | None, text: str, expected_code: int, message: str) -> None:
    """Assert that the command succeeded, or exited with `expected_code` and `message`."""
    assert exit_code in (0, expected_code) and not re.search("Traceback|Exception|Warning", text), (
        text
    )
    assert not exit_code or re.match(message, text.rstrip().rpartition("\n")[-1]), text


def run_benchmark(parser, arguments) -> None:
    parser.add_argument("--kills", type=int, default=50, help="in all")
    parser.add_argument("--others", type=int, default=3, help="of each, for each command")
    parser.add_argument("--disk", type=Path, help="a file system of 16 to 256 MB, to fill")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    disk = options.disk and options.disk.resolve()
    if disk and shutil.disk_usage(disk).total > MAX_DISK_BYTES:
        sys.exit(f"--disk={disk} exceeds {MAX_DISK_BYTES} bytes; mount a smaller tmpfs")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        with redirect_stderr(StringIO()):
            write_inputs()
        for index, name in enumerate(options.commands):
            rng = random.Random(f"{options.seed} {name}")
            kill_count = len(range(index, options.kills, len(options.commands)))
            faults = ["kill"] * kill_count + ["ctrl_c", "full_disk"] * options.others
            injector = FaultInjector(name, disk, rng)
            for fault in [*rng.sample(faults, len(faults)), "concurrent_command"]:
                injector.run_fault(fault)
            injector.output_directory.parent.rmdir()
            print(json.dumps({"command": name} | dict(sorted(injector.counts.items()))), flush=True)
