import torch

from manifold_sae.grouping.regrouping import propose_regrouping
from manifold_sae.manifolds import Circle, Sphere
from manifold_sae.ops.frames import orthonormalize_groups
from manifold_sae.saes import SAESpec
from manifold_sae.saes.frames import sort_by_group


def build_axis_aligned_sae(encoder, **options):
    """Build an SAE with three groups of four, whose decoder is the identity."""
    sae = SAESpec(arch="grouped", d_in=12, width=12, l0=4, options=options).build()
    weights = {"W_dec": torch.eye(12), "encoder": encoder, "threshold": torch.tensor(0.05)}
    sae.load_state_dict(sae.state_dict() | weights)
    return sae.requires_grad_(False)


def apply_regrouping(sae, x):
    for edit in map(sae._build_edit, propose_regrouping(sae.encode(x), sae.W_dec, sae.groups)):
        for name, rows in edit.rows.items():
            getattr(sae, name)[edit.latents] = rows
    return sae


def sample_points(shape, n=400):
    return shape.embed(shape.sample(n, torch.Generator().manual_seed(0)))


def test_active_group_keeps_all_signed_entries_or_top_k():
    x = torch.tensor([[1.0, -3, 2, 0.01, 0.01, 0.01, 0.01, 0.01, -1, 0.2, 0.1, 0.5]])
    dense = build_axis_aligned_sae(torch.eye(12)).encode(x).to_dense()
    assert dense.equal(x * torch.tensor([1] * 4 + [0] * 4 + [1] * 4))
    assert build_axis_aligned_sae(torch.eye(12), keep=2).encode(x).columns.tolist() == [1, 2, 8, 11]


def test_orthonormalization_preserves_group_spans():
    groups = torch.tensor([0, 1, 0, 3, 1, 0])
    before = torch.randn(6, 20, generator=torch.Generator().manual_seed(0))
    orthonormalize_groups(after := before.clone(), *sort_by_group(groups))
    for group in (0, 1):
        frame, rows = after[groups == group], before[groups == group]
        torch.testing.assert_close(frame @ frame.T, torch.eye(len(frame)))
        torch.testing.assert_close(rows @ frame.T @ frame, rows, atol=1e-4, rtol=0)
    assert after[3].equal(before[3])


def test_regrouping_splits_two_circles_into_two_groups():
    x = torch.block_diag(sample_points(Circle()), sample_points(Circle()), torch.zeros(0, 8))
    sae = apply_regrouping(build_axis_aligned_sae(torch.eye(12)), x)
    is_active = sae.encode(x).to_dense().unflatten(1, (3, 4)).any(2)
    assert is_active.sum(1).eq(1).all()
    assert not (is_active[:400].any(0) & is_active[400:].any(0)).any()
    torch.testing.assert_close(sae(x), x, atol=1e-4, rtol=0)


def test_regrouping_merges_sphere_divided_between_two_groups():
    x = torch.zeros(400, 12)
    x[:, [0, 1, 4]] = sample_points(Sphere())
    x = torch.cat([x, torch.zeros(400, 12)])
    sae = apply_regrouping(build_axis_aligned_sae(torch.eye(12)), x)
    assert len(sae.groups[sae.encode(x).columns].unique()) == 1
    torch.testing.assert_close(sae(x), x, atol=1e-4, rtol=0)
