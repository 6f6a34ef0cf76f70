"""SAELens's SAEs, trainer and synthetic model, on the same batches and schedule as ours."""

from pathlib import Path

import torch
from sae_lens import synthetic
from sae_lens.config import LoggingConfig, SAETrainerConfig
from sae_lens.registry import get_sae_training_class
from sae_lens.saes.sae import TrainStepInput
from sae_lens.training.sae_trainer import SAETrainer

import manifold_sae as ms
from manifold_sae.saes.matryoshka import Matryoshka
from manifold_sae.saes.penalised import Controller
from manifold_sae.training import TrainSpec
from manifold_sae.training.loader import NormalizedBatchLoader

BLOCK_SIZE = 4
DEAD_FEATURE_WINDOW = (
    100  # steps; its default of 1,000 would never revive a latent in runs this short
)


def build_published_config(seed: int) -> synthetic.SyntheticModelConfig:
    return synthetic.SyntheticModelConfig(
        num_features=16_384,
        hidden_dim=768,
        firing_probability=synthetic.ZipfianFiringProbabilityConfig(0.5, 0.4, 5e-4),
        hierarchy=synthetic.HierarchyConfig(
            total_root_nodes=128,
            branching_factor=4,
            max_depth=3,
            mutually_exclusive_portion=1.0,
            compensate_probabilities=True,
            scale_children_by_parent=True,
        ),
        correlation=synthetic.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        mean_firing_magnitudes=synthetic.LinearMagnitudeConfig(5.0, 4.0),
        std_firing_magnitudes=synthetic.FoldedNormalMagnitudeConfig(0.5, 0.5),
        bias=0.5,
        seed=seed,
    )


def build_sae(arch, d, width, l0):
    prefixes = [round(fraction * width) for fraction in Matryoshka.Options().prefixes]
    unit_norm = {"decoder_init_norm": 1.0}
    jumprelu_settings = unit_norm | {
        "jumprelu_init_threshold": 0.5,
        "jumprelu_bandwidth": 1.0,
        "jumprelu_ste_to_input": True,
    }
    name, settings = {
        "relu": ("standard", unit_norm),
        "gated": ("gated", unit_norm),
        "jumprelu": ("jumprelu", jumprelu_settings),
        "topk": ("topk", {"k": int(l0)}),
        "batchtopk": ("batchtopk", {"k": l0}),
        "matryoshka": ("matryoshka_batchtopk", {"k": l0, "matryoshka_widths": [*prefixes, width]}),
        "grouped": ("batchtopk_bsf", {"k": l0 / BLOCK_SIZE, "block_size": BLOCK_SIZE}),
    }[arch]
    sae_class, config_class = get_sae_training_class(name)
    return sae_class(config_class(d_in=d, d_sae=width, **settings))


def train_sae(world, arch: str, output_directory: Path, autocast=False, **settings) -> ms.SAE:
    """Train with SAELens, using our sparse initialization, L0 controller and calibration."""
    spec, (width, l0) = TrainSpec(**settings), (world.spec.defaults.width, world.spec.defaults.l0)
    torch.manual_seed(spec.seed)
    sae = build_sae(arch, world.d, width, l0)
    loader = NormalizedBatchLoader(world, spec.seed, spec.batch_size, torch.device("cpu"))
    config = SAETrainerConfig(
        total_training_samples=spec.steps * spec.batch_size,
        train_batch_size_samples=spec.batch_size,
        lr=spec.lr,
        lr_end=spec.lr,
        lr_warm_up_steps=round(spec.warmup * spec.steps),
        lr_decay_steps=round(spec.decay * spec.steps),
        dead_feature_window=DEAD_FEATURE_WINDOW,
        autocast=autocast,
        logger=LoggingConfig(log_to_wandb=False),
    )
    trainer = SAETrainer(config, sae, map(loader.get_batch, range(spec.steps)))
    controller, coefficients = Controller(l0), dict.fromkeys(sae.get_coefficients(), 0.0)
    trainer.get_coefficients = lambda: coefficients
    if (
        coefficients
    ):  # from a dense start, the penalty that reaches L0 in time leaves most latents dead
        calibrate_l0(sae, arch, loader.sample_auxiliary_rows(4096, "initialise"), l0)
    for x in trainer.data_provider:
        codes = trainer.step(x).feature_acts
        trainer.n_training_steps += 1
        for name in coefficients:
            coefficients[name] = float(controller.update_weight(codes.count_nonzero() / len(x)))
    with torch.no_grad():
        x = loader.sample_auxiliary_rows(16_384, "calibrate")
        if coefficients:
            calibrate_l0(sae, arch, x, l0)
        elif arch != "topk":
            sae.cfg.topk_threshold_lr = 1  # its running threshold lags behind a short run
            sae.training_forward_pass(TrainStepInput(x, {}, None, spec.steps, False))
        sae.fold_activation_norm_scaling_factor(1 / loader.scale)
        sae.b_dec += loader.mean
    sae.save_inference_model(output_directory)
    return ms.load_sae(output_directory)


@torch.no_grad()
def calibrate_l0(sae, arch, x, l0):
    sae.fold_W_dec_norm()
    margins = (x - sae.b_dec) @ sae.W_enc + (sae.b_gate if arch == "gated" else sae.b_enc)
    if arch == "jumprelu":
        margins -= sae.threshold
    excess = margins.flatten().topk(round(l0 * len(x))).values[-1]
    if arch == "jumprelu":
        sae.threshold += excess
    else:
        (sae.b_gate if arch == "gated" else sae.b_enc).sub_(excess)
