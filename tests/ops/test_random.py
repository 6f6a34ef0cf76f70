import scipy.stats
import torch

from manifold_sae.ops.random import derive_keys, sample_normal, sample_uniform


def test_derive_keys_matches_splitmix64():
    state, expected = 1234567, []
    for _ in range(5):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(z ^ z >> 31)
    assert [key % 2**64 for key in derive_keys(1234567, torch.arange(5)).tolist()] == expected


def test_uniform_stream_is_independent_of_start_position():
    keys = derive_keys(3, torch.arange(4))
    assert torch.equal(sample_uniform(keys, 20)[:, 7:], sample_uniform(keys, 13, 7))


def test_normals_are_gaussian_and_independent_across_keys_and_positions():
    draws = sample_normal(derive_keys(0, torch.arange(400)), 400, std=2.0)
    assert scipy.stats.kstest(draws.flatten().numpy(), scipy.stats.norm(0, 2).cdf).pvalue > 1e-3
    for matrix in (draws, draws.T):
        correlations = matrix.corrcoef().fill_diagonal_(0)
        assert correlations.abs().max() < 5.5 / 400**0.5
