"""The peers' versions of the jobs in speed_jobs.py. Each function returns seconds by peer name.

The peers are imported lazily: most jobs have none, and importing them takes seconds.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import manifold_sae as ms
from benchmarks import speed_jobs as jobs
from benchmarks.timing import time_call
from manifold_sae.sentences.encoders import DEFAULT_MODEL
from manifold_sae.worlds import get_preset

PEER_NAMES = {"saelens": "SAELens", "sparsify": "sparsify"}


def build_model_config(features=jobs.FEATURE_COUNT):
    from benchmarks.saelens_reference import build_published_config

    config = build_published_config(0)
    config.num_features, config.hidden_dim = features, jobs.D
    config.hierarchy.total_root_nodes = features // jobs.FEATURES_PER_TREE
    return config


def time_world(features):
    from benchmarks.peer_timings import time_building

    step_count = get_preset("synthsaebench-16k").orthogonalisation.steps
    return {"SAELens": time_building(step_count, build_model_config(features))}


def time_sampling(rows):
    from benchmarks import peer_timings as peers

    _, batch = peers.find_fastest_sampler(build_model_config())
    return {"SAELens": batch * rows / peers.BATCH_SIZE}


def time_training(rows):
    from benchmarks import peer_timings as peers

    model, sampling = peers.find_fastest_sampler(build_model_config())
    with torch.no_grad():
        batches = [model.sample(peers.BATCH_SIZE) for _ in range(4)]
    step = peers.time_steps("batchtopk", batches, jobs.WIDTH, jobs.L0)["saelens"]
    return {"SAELens": (sampling + step) * rows / peers.BATCH_SIZE}


def time_evaluation(rows):
    from benchmarks import peer_timings as peers

    model, _ = peers.find_fastest_sampler(build_model_config())
    with TemporaryDirectory() as directory:
        exported = ms.export_sae(ms.load_sae("../small/train"), Path(directory, "sae"))
        peers.time_evaluation(model, exported, rows)  # to warm up, as ours was
        return {"SAELens": peers.time_evaluation(model, exported, rows)}


def time_embedding(_):
    from sentence_transformers import SentenceTransformer

    lines = Path("sentences.txt").read_text().splitlines()
    duration = time_call(lambda: SentenceTransformer(DEFAULT_MODEL).encode(lines, batch_size=64))
    return {"sentence-transformers": duration}


def time_collection(tokens):
    """Time SAELens without model loading, which our time includes."""
    from benchmarks.language_speed import create_saelens_collector

    collector = create_saelens_collector(Path("text.jsonl"), False, jobs.MODEL, jobs.LAYER, tokens)
    with TemporaryDirectory() as directory:
        return {"SAELens": time_call(lambda: collector(directory))}


def time_architecture(arch, shape):
    from benchmarks.peer_timings import time_steps

    batches = torch.from_numpy(np.load("x.npy")[: 4 * jobs.BATCH_SIZE]).split(jobs.BATCH_SIZE)
    times = time_steps(arch, batches, *shape[1:])
    return {PEER_NAMES[peer]: jobs.STEP_COUNT * step for peer, step in times.items()}


PEER_JOBS = {
    "world": time_world,
    "sample": time_sampling,
    "train": time_training,
    "eval-plain": time_evaluation,
}
PEER_JOBS |= {"embed": time_embedding, "collect": time_collection}
PEER_JOBS |= {arch: partial(time_architecture, arch) for arch in jobs.ARCHS_WITH_PEERS}
