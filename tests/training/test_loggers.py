"""TensorBoard and offline Weights & Biases logs, read back from their files."""

import json
import os
import shutil
import signal
import struct
from pathlib import Path
from unittest.mock import Mock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner
from wandb.proto.wandb_internal_pb2 import Record

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.studies.trial import Trial
from manifold_sae.training import read_metrics

SETTINGS = {"samples": 1280, "batch_size": 64, "width": 40, "l0": 4} | {
    "device": "cpu",
    "progress": False,
}
STEPS = list(range(1, 21))
# A .wandb file is a LevelDB log after a header of its own.
BLOCK_SIZE, FILE_HEADER_SIZE, CHUNK_HEADER = 32768, 7, struct.Struct("<IHB")
FULL_CHUNK, LAST_CHUNK = 1, 4


@pytest.fixture(scope="module", autouse=True)
def wandb_environment(tmp_path_factory):
    """Keep wandb's files out of the home directory, and stop its service process afterward."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


def read_wandb_records(directory):
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        content, offset, message = path.read_bytes(), FILE_HEADER_SIZE, b""
        while offset + CHUNK_HEADER.size <= len(content):
            if (padding := -offset % BLOCK_SIZE) and padding < CHUNK_HEADER.size:
                offset += padding
            _, length, chunk_type = CHUNK_HEADER.unpack_from(content, offset)
            offset += CHUNK_HEADER.size + length
            message += content[offset - length : offset]
            if chunk_type in (FULL_CHUNK, LAST_CHUNK):
                yield Record.FromString(message)
                message = b""


def read_wandb_log(directory):
    histories = [r.history for r in read_wandb_records(directory) if r.HasField("history")]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
        for history in histories
    ]
    assert [history.step.num for history in histories] == [row["step"] for row in rows]
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in rows]


def read_tensorboard_log(directory):
    # Without purging, a step that was written twice is read twice.
    events = EventAccumulator(str(directory / "tensorboard"), purge_orphaned_data=False).Reload()
    keys = events.Tags()["scalars"]
    return [
        {"step": scalars[0].step} | {k: s.value for k, s in zip(keys, scalars, strict=True)}
        for scalars in zip(*map(events.Scalars, keys), strict=True)
    ]


READERS = {"tensorboard": read_tensorboard_log, "wandb": read_wandb_log}
LOGGERS = ["tensorboard", pytest.param("wandb", marks=pytest.mark.slow)]


def assert_log_matches_metrics(logger, directory):
    actual, expected = READERS[logger](directory), read_metrics(directory)
    assert expected and actual == [pytest.approx(record, rel=1e-6) for record in expected]


@pytest.fixture(scope="module")
def unlogged_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlogged")
    ms.train("tiny", "topk", out=directory, **SETTINGS)
    return directory


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("logger", LOGGERS)
def test_resumed_run_logs_each_step_once_and_keeps_its_results(logger, tmp_path, unlogged_run):
    def send_sigint(trainer, record):
        if record["step"] == 5:
            signal.raise_signal(signal.SIGINT)

    def raise_before_checkpoint(trainer, record):
        if record["step"] == 12:  # steps 6 to 11 are logged, and the next call repeats them
            raise RuntimeError("simulated crash")

    settings = SETTINGS | {"out": tmp_path, "log": logger}
    with pytest.raises(KeyboardInterrupt):
        ms.train("tiny", "topk", observer=send_sigint, **settings)
    with pytest.raises(RuntimeError, match="simulated crash"):
        ms.train("tiny", "topk", observer=raise_before_checkpoint, **settings)
    for _ in range(2):
        ms.train("tiny", "topk", **settings)
    assert [record["step"] for record in READERS[logger](tmp_path)] == STEPS
    assert_log_matches_metrics(logger, tmp_path)
    assert not (unlogged_run / logger).exists()
    for name in ("run.json", "sae.json", "sae.safetensors", "metrics.jsonl"):
        assert (tmp_path / name).read_bytes() == (unlogged_run / name).read_bytes()
    if logger == "wandb":
        records = list(read_wandb_records(tmp_path))
        assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
        assert [r.exit.exit_code for r in records if r.HasField("exit")] == [1, 1, 0]


@pytest.mark.slow
def test_finished_run_is_logged_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "train tiny --arch topk --samples 640 --batch-size 64 --device cpu"
    for options in ("", " --log tensorboard --log WandB"):
        assert CliRunner().invoke(app, command + options, catch_exceptions=False).exit_code == 0
    (directory,) = (tmp_path / "runs").iterdir()
    for logger in READERS:
        assert_log_matches_metrics(logger, directory)


@pytest.mark.slow
def test_wandb_needs_no_run_directory_and_keeps_active_run(tmp_path):
    with wandb.init(dir=tmp_path) as active_run:
        ms.train("tiny", "topk", log="wandb", **SETTINGS)
        assert wandb.run is active_run
    assert read_wandb_log(tmp_path) == []
    default_directory = Path(os.environ["WANDB_DIR"])
    assert [record["step"] for record in read_wandb_log(default_directory)] == STEPS


@pytest.mark.slow
def test_offline_run_replaces_segment_of_killed_process(tmp_path):
    killed = tmp_path / "killed"

    def copy_run_directory(trainer, record):
        if record["step"] == 12:  # the copy has the files that a kill would leave
            shutil.copytree(tmp_path / "run", killed, symlinks=True)

    settings = SETTINGS | {"log": "wandb"}
    ms.train("tiny", "topk", out=tmp_path / "run", observer=copy_run_directory, **settings)
    ms.train("tiny", "topk", out=killed, **settings)
    assert_log_matches_metrics("wandb", killed)
    suffixes = sorted(path.suffix for path in killed.glob("wandb/offline-run-*/run-*"))
    assert suffixes == [".incomplete", ".wandb"]


def test_online_run_resumes_at_next_step_of_server(tmp_path, monkeypatch):
    def raise_error(trainer, record):
        if record["step"] == 12:
            raise RuntimeError("simulated crash")

    run = Mock(offline=False, step=0)
    monkeypatch.setattr(wandb, "init", Mock(return_value=run))
    with pytest.raises(RuntimeError, match="simulated crash"):
        ms.train("tiny", "topk", out=tmp_path, log="wandb", observer=raise_error, **SETTINGS)
    run.reset_mock()
    run.step = 8  # steps 8 to 11 were not uploaded
    ms.train("tiny", "topk", out=tmp_path, log="wandb", **SETTINGS)
    assert [call.kwargs["step"] for call in run.log.call_args_list] == STEPS[7:]


def test_wandb_error_is_user_error(monkeypatch):
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.UsageError("No API key configured")))
    with pytest.raises(ms.UserError, match="cannot start a run: No API key"):
        ms.train("tiny", "topk", log="wandb", **SETTINGS)


@pytest.mark.parametrize("command", ["bench tiny --arch topk", "study sweep.toml --workers 1"])
def test_commands_pass_log_to_train(command, tmp_path, monkeypatch):
    def run_in_process(jobs, worker_count):
        yield from (
            (job, Trial.parse(job.trial).execute(job.directory, "cpu", job.log)) for job in jobs
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("manifold_sae.studies.engine.run_locally", run_in_process)
    train = Mock(side_effect=ms.UserError("simulated failure"))
    monkeypatch.setattr("manifold_sae.pipelines.run_config.train", train)
    Path("sweep.toml").write_text("worlds = ['tiny']\narchs = ['topk']\nseeds = [0]\n")
    CliRunner().invoke(app, f"{command} --log wandb", catch_exceptions=False)
    assert train.call_args.kwargs["log"] == ("wandb",)


def test_tensorboard_skips_observer_values_that_are_not_numbers(tmp_path):
    def add_values(trainer, record):
        record |= {"note": "text", "sizes": [1, 2], "double": 2 * record["step"]}

    ms.train("tiny", "topk", out=tmp_path, log=["tensorboard"], observer=add_values, **SETTINGS)
    last_record = read_tensorboard_log(tmp_path)[-1]
    assert last_record["double"] == 40 and not {"note", "sizes"} & last_record.keys()


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("tensorbord", "did you mean 'tensorboard'"),
        (True, "unknown logger 'True'; choose from: tensorboard, wandb"),
        ("tensorboard", "writes to the run directory, but out=None"),
    ],
)
def test_invalid_log_raises_user_error(log, message):
    with pytest.raises(ms.UserError, match=message):
        ms.train("tiny", "topk", log=log, **SETTINGS)
