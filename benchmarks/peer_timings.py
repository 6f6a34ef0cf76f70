"""Timings of SAELens and sparsify, in seconds, each at its fastest setting."""

import os
from itertools import pairwise, product
from statistics import median
from types import SimpleNamespace

import torch

if not torch.cuda.is_available():
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # its Triton decoder needs a GPU

import sae_lens
import sparsify
from sae_lens import synthetic
from sae_lens.config import LoggingConfig, SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

from benchmarks import timing
from benchmarks.saelens_reference import build_published_config, build_sae
from benchmarks.timing import time_call, time_median_call
from benchmarks.worlds import BATCH_SIZE

# Without hardware support, a bfloat16 product is many times slower than a float32 one.
AUTOCAST_MODES = (True, False) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else (False,)


def enable_autocast(enabled, device="cpu"):
    return torch.autocast(torch.device(device).type, torch.bfloat16, enabled=enabled)


def create_saelens_step(arch, batches, width, l0, autocast, compiled=False, **settings):
    """Return a training step function. Its auxiliary loss costs nothing while no latent is dead."""
    sae = build_sae(arch, batches[0].shape[1], width, l0)
    if settings:
        sae = type(sae)(type(sae.cfg).from_dict(sae.cfg.to_dict() | settings))
    sae.to(device := batches[0].device)
    if compiled:  # what its runner does for `compile_sae`
        sae.training_forward_pass = torch.compile(sae.training_forward_pass)
    config = SAETrainerConfig(
        device=str(device),
        total_training_samples=10**8,
        train_batch_size_samples=len(batches[0]),
        lr_end=3e-5,
        autocast=autocast,
        logger=LoggingConfig(log_to_wandb=False),
    )
    trainer = SAETrainer(config, sae, iter(()))

    def run_step():
        trainer.step(batches[trainer.n_training_steps % len(batches)])
        trainer.n_training_steps += 1

    return run_step


def create_sparsify_step(batches, width, l0, autocast):
    """Return the step of sparsify's loop, with fused Adam. Its trainer needs a language model."""
    device = batches[0].device
    sae = sparsify.Sae(batches[0].shape[1], sparsify.SaeConfig(num_latents=width, k=l0), device)
    adam = torch.optim.Adam(sae.parameters(), lr=1e-4, fused=True)
    dead, order = torch.zeros(width, dtype=torch.bool, device=device), iter(range(10**8))

    def run_step():
        sae.set_decoder_norm_to_unit_norm()
        with enable_autocast(autocast, device):
            out = sae(batches[next(order) % len(batches)], dead_mask=dead)
        (out.fvu + out.auxk_loss / 32).backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        adam.step()
        adam.zero_grad()

    return run_step


def time_steps(arch, batches, width, l0):
    """Return each peer's step time. Each precision is tried only where it might be the faster."""
    autocast_modes = AUTOCAST_MODES if batches[0].shape[1] * width <= 2**22 else AUTOCAST_MODES[:1]
    variants = [{}, {"use_sparse_activations": True}] if arch == "topk" else [{}]
    times = {
        "saelens": min(
            time_median_call(create_saelens_step(arch, batches, width, l0, autocast, **settings))
            for autocast, settings in product(autocast_modes, variants)
        )
    }
    if arch == "topk":
        times["sparsify"] = min(
            time_median_call(create_sparsify_step(batches, width, l0, c)) for c in autocast_modes
        )
    return times


def build_synthetic_model(model_config=None, device="cpu"):
    return synthetic.SyntheticModel(model_config or build_published_config(0), device=device)


def time_building(steps, model_config=None):
    """Time building a model. Orthogonalization steps have equal cost, so one is extrapolated."""
    start = timing.read_clock()
    directions = build_synthetic_model(model_config).feature_dict.feature_vectors
    setup_seconds = timing.read_clock() - start
    return setup_seconds + steps * time_call(
        lambda: synthetic.orthogonalize_embeddings(directions, 1)
    )


@torch.no_grad()
def find_fastest_sampler(model_config=None):
    """Return a model, with sparse tensors if they are faster, and its minimum time per batch."""
    model, times = build_synthetic_model(model_config), {}
    for model.use_sparse_tensors, autocast in product((False, True), AUTOCAST_MODES):
        with enable_autocast(autocast):
            times[model.use_sparse_tensors, autocast] = time_median_call(
                lambda: model.sample(BATCH_SIZE)
            )
    model.use_sparse_tensors = times[True, False] < times[False, False]
    return model, min(times.values())


def time_evaluation(model, directory, rows, batches=5):
    """Time `batches` batches, and extrapolate to `rows` rows at their median."""
    sae, starts = sae_lens.SAE.load_from_disk(directory), []

    def sample_and_record(count):
        starts.append(timing.read_clock())
        return model.activation_generator.sample(count)

    arguments = (
        sae,
        model.feature_dict,
        SimpleNamespace(sample=sample_and_record),
        batches * BATCH_SIZE,
        BATCH_SIZE,
    )
    total = time_call(lambda: synthetic.eval_sae_on_synthetic_data(*arguments))
    return total + (rows / BATCH_SIZE - batches) * median(b - a for a, b in pairwise(starts))


def run_three_steps():
    model = build_synthetic_model()
    with torch.no_grad():
        batches = [model.sample(BATCH_SIZE)]
    step = create_saelens_step("batchtopk", batches, 4096, 25, AUTOCAST_MODES[0])
    for _ in range(3):
        with torch.no_grad():
            batches[0] = model.sample(BATCH_SIZE)
        step()
