import pytest
import torch


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture
def x():
    """Rows with widely varying norms and a non-zero mean, including one row of zeros."""
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(200, 12, generator=generator) * torch.logspace(-1, 1, 200)[:, None] + 0.3
    rows[0] = 0
    return rows


@pytest.fixture
def assert_outputs():
    """An assertion that an SAE gives these codes and this reconstruction, within 1e-4 per row."""

    def assert_outputs_close(sae, x, codes, reconstruction):
        assert 0 < codes.count_nonzero() < codes.numel()
        encoded = sae.encode(x)
        for actual, expected in (
            (encoded.to_dense(), codes),
            (sae.decode(encoded), reconstruction),
        ):
            assert actual.shape == expected.shape
            assert ((actual - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1) + 1e-7).all()

    return assert_outputs_close


@pytest.fixture
def make_saelens_sae():
    """A factory of SAELens SAEs with all weights random, so that ignoring one fails a test."""
    from sae_lens import registry

    @torch.no_grad()
    def build_sae(name, training=False, **config):
        get_classes = registry.get_sae_training_class if training else registry.get_sae_class
        cls, config_class = get_classes(name)
        sae = cls(config_class(d_in=12, d_sae=24, **config))
        for key, tensor in sae.state_dict().items():
            tensor.normal_(std=0.5)
            if "threshold" in key:
                tensor.abs_().add_(0.5)
        return sae.requires_grad_(False)

    return build_sae
