import pytest
import scipy.stats
import torch

from manifold_sae.sources.shuffle import shuffle_indices


@pytest.mark.parametrize("total", [1, 2, 3, 16, 17, 1000, 4097])
def test_every_epoch_is_a_permutation(total):
    epochs = shuffle_indices(torch.arange(3 * total), total, key=9).view(3, total)
    assert torch.equal(epochs.sort().values, torch.arange(total).expand(3, -1))


def test_epochs_and_keys_give_uncorrelated_orders():
    orders = [shuffle_indices(torch.arange(4000), 2000, key).view(2, -1) for key in (0, 1)]
    first = orders[0][0]
    series = torch.cat([*orders, torch.arange(2000)[None], first.roll(1)[None]])
    assert series.double().corrcoef().fill_diagonal_(0).abs().max() < 4 / 2000**0.5


def test_rows_are_uniformly_distributed_at_each_position():
    epochs = shuffle_indices(torch.arange(10 * 5000), 10, key=0).view(-1, 10)
    table = torch.bincount((epochs * 10 + torch.arange(10)).flatten())
    assert scipy.stats.chisquare(table.numpy(), ddof=18).pvalue > 1e-3


def test_shuffle_supports_random_access_to_trillions_of_rows():
    positions, total = torch.arange(2000) + 5 * 10**12, 3 * 10**12
    rows = shuffle_indices(positions, total, key=1)
    assert len(rows.unique()) == 2000
    assert scipy.stats.kstest((rows.double() / total).numpy(), "uniform").pvalue > 1e-3
    assert torch.equal(shuffle_indices(positions[700:703], total, key=1), rows[700:703])
