"""Training straight from a model, through a shuffle buffer."""

import json
import signal
from unittest.mock import patch

import pytest
import torch
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.model import LanguageModel
from manifold_sae.sources.streamed import ActivationStream, StreamReader
from manifold_sae.training import TrainSpec
from manifold_sae.training.shuffle_buffer import SEGMENTS_FILE, ShuffleBuffer

# Each document has three windows of 8 rows.
DOCUMENTS = torch.randint(2, 258, (200, 27), generator=torch.Generator().manual_seed(0)).tolist()
SETTINGS = {"width": 32, "l0": 4, "batch_size": 32, "progress": False}


@pytest.fixture(scope="module")
def model(save_tiny_model):
    return LanguageModel(save_tiny_model("llama"), 1, device="cpu", truncate=True)


@pytest.fixture
def create_stream(model):
    def create(documents=DOCUMENTS, buffer_size=256):
        return ms.stream_activations(documents, model, context=9, buffer_size=buffer_size)

    return create


def start_buffer(stream, **settings):
    buffer = ShuffleBuffer(stream, TrainSpec(batch_size=32, **settings))
    buffer.start(None, progress=False)
    return buffer


@pytest.fixture
def default_sigint_handler():
    """A background job inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_at(step):
    def observe(trainer, _):
        if trainer.step == step:
            signal.raise_signal(signal.SIGINT)

    return observe


def test_buffer_shuffles_each_collected_row_into_one_split(model, create_stream, tmp_path):
    shards = ms.collect(DOCUMENTS, model, context=9, out=tmp_path, progress=False)
    collected, documents = shards.take(torch.arange(len(shards))), shards.read_numbers("document")
    buffer = start_buffer(create_stream(), samples=1024)
    x = torch.cat([buffer.rows(0, 0, 1024), buffer.validation.rows(0, 0, len(buffer.validation))])
    distances, indices = torch.cdist(x.double(), collected.double()).min(1)
    assert distances.max() < 1e-3
    assert len(indices.unique()) == len(x) == 1024 + 204
    training, validation = documents[indices[:1024]], documents[indices[1024:]]
    assert not torch.isin(training, validation).any()
    assert training[:256].max() <= training[256:].min()
    assert len(training[:32].unique()) > 8  # in order, a batch would span 2 documents
    assert torch.equal(buffer.rows(0, 250, 20), x[250:270])


def test_copies_of_validation_documents_are_not_trained_on(create_stream):
    with pytest.warns(UserWarning, match="the model is run on it again"):
        x = (buffer := start_buffer(create_stream(DOCUMENTS[:30] * 2), samples=2048)).rows(
            0, 0, 2048
        )
    validation = buffer.validation.rows(0, 0, len(buffer.validation))
    assert torch.cdist(x.double(), validation.double()).min() > 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the text has fewer tokens")
@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize(("step", "document_count"), [(43, 200), (56, 40), (64, 200)])
def test_resume_is_exact_without_recomputing_prefix(
    model, create_stream, tmp_path, step, document_count
):
    documents = DOCUMENTS[:document_count]
    settings = SETTINGS | {"arch": "batchtopk", "samples": 2048}
    expected = ms.train(create_stream(documents), **settings)
    settings["out"] = tmp_path
    with pytest.raises(KeyboardInterrupt):
        ms.train(create_stream(documents), observer=interrupt_at(step), **settings)
    changed = create_stream([*documents[:35], [5] * 27, *documents[36:]])
    with pytest.raises(ms.UserError, match="other text"):
        ms.train(changed, **settings)
    with (tmp_path / SEGMENTS_FILE).open("a") as file:
        file.write('{"rows": 2')
    with patch.object(model, "compute_activations", wraps=model.compute_activations) as compute:
        actual = ms.train(create_stream(documents), **settings)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert actual.metadata == expected.metadata
    # The first segment, the validation rows, and those of the 8 segments that have steps left.
    assert compute.call_count == 2 + max(1, 8 - step // 8)
    assert ms.train(create_stream(documents), **settings).metadata == expected.metadata
    with pytest.raises(ms.UserError, match="other text"):
        ms.train(changed, **settings)


@pytest.mark.slow
def test_streamed_sae_has_origin_and_fvu_of_stored_training(model, create_stream, tmp_path):
    shards = ms.collect(DOCUMENTS, model, context=9, out=tmp_path, progress=False)
    settings = SETTINGS | {"arch": "topk", "samples": 3840}
    streamed, stored = ms.train(create_stream(), **settings), ms.train(shards, **settings)
    assert get_sae_origin(streamed) == get_sae_origin(stored)
    assert streamed.metadata["training_rows"] == 3840
    assert streamed.metadata["validation_rows"] > 200
    expected = pytest.approx(stored.metadata["validation_fvu"], abs=0.04)
    assert streamed.metadata["validation_fvu"] == expected


class OutlierReader(StreamReader):
    def iterate_validation_rows(self):
        return self.iterate_rows({}, 100)

    def iterate_rows(self, start, row_count):
        self.position = {"segment": start.get("segment", 0) + 1}
        x = torch.randn(row_count, 8, generator=torch.Generator().manual_seed(row_count))
        x[5] *= 1000
        yield x


class OutlierStream(ActivationStream):
    d, dtype, buffer_size = 8, torch.float32, 256

    def identity(self):
        return {}

    def create_reader(self, validation_fraction, validation_count):
        return OutlierReader()

    def require_same_input(self, position):
        pass


@pytest.mark.parametrize("outlier_count", [4, 0])
def test_buffer_excludes_outliers_unless_disabled(outlier_count):
    buffer = start_buffer(OutlierStream(), samples=1024, exclude_outliers=bool(outlier_count))
    assert int((buffer.rows(0, 0, 1024).norm(dim=1) > 100).sum()) == 4 - outlier_count
    assert buffer.count_rows() == {
        "training_rows": 1024 - outlier_count,
        "validation_rows": 100 - outlier_count // 4,
        "outlier_rows": outlier_count,
    }


def test_stream_rejects_invalid_use(model, create_stream):
    with pytest.raises(ms.UserError, match="iterator"):
        create_stream(iter(DOCUMENTS))
    with pytest.raises(ms.UserError, match="pass `samples`"):
        ms.stream_activations(DOCUMENTS, model, tokens=5)
    with pytest.raises(ms.UserError, match="buffer_size=16 must be at least batch_size=32"):
        ms.train(create_stream(buffer_size=16), **SETTINGS)
    with pytest.raises(ms.UserError, match=r"buffer_size=10+ needs at least"):
        ms.train(create_stream(buffer_size=10**12), samples=10**12, **SETTINGS)
    with pytest.raises(ms.UserError, match="no document of two"):
        ms.train(create_stream(["a"]), **SETTINGS)
    with pytest.raises(ms.UserError, match="only `train` accepts a stream"):
        ms.plant(create_stream(), "strong")


@pytest.mark.slow
def test_stream_command_trains_a_run_that_other_commands_open(model, tmp_path, monkeypatch):
    def run_command(line):
        return CliRunner().invoke(app, line, catch_exceptions=False).output

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": d}) for d in DOCUMENTS))
    line = f"stream a.jsonl --model {model.name} --layer 1 --precision bfloat16 --out run"
    line += " --samples 1024 --batch-size 64 --width 32 --buffer-size 512"
    assert "did you mean" in run_command(f"{line} --set sede=1")
    assert "Validation FVU" in run_command(line)
    assert "buffer_size is 512 there and 256 here" in run_command(f"{line} --buffer-size 256")
    assert "trained on a stream" in run_command("eval run")
    assert "layer 1" in run_command("collect a.jsonl --sae run --tokens 50 --out rows")
    assert "report.html" in run_command("report run")
