import numpy as np
import pytest

from manifold_sae.studies import engine, workers


@pytest.fixture
def in_process(monkeypatch, set_threads):
    """Run jobs in the test process, since starting a worker takes seconds."""
    monkeypatch.setattr(
        engine, "run_locally", lambda jobs, _: ((j, workers.run_job(j)) for j in jobs)
    )


@pytest.fixture(scope="session")
def background(tmp_path_factory):
    """The path of 6,000 anisotropic Gaussian rows of 64 dimensions."""
    path = tmp_path_factory.mktemp("background") / "rows.npy"
    rows = np.random.default_rng(0).normal(size=(6000, 64)) * np.linspace(1, 0.5, 64)
    np.save(path, rows.astype("float32"))
    return path
