"""The stored index of codes, and pages of rows without tokens."""

import os

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.latents import cache, code_store, write_feature_pages
from manifold_sae.saes import SAESpec
from manifold_sae.sources import ArraySource, write_shards

ROW_COUNT, D, WIDTH = 1000, 8, 16


@pytest.fixture(autouse=True)
def small_shards(monkeypatch, tmp_path):
    monkeypatch.setenv("MSAE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(code_store, "_BATCH_ROWS", 100)
    monkeypatch.setattr(code_store, "_SHARD_ROWS", 300)


@pytest.fixture
def x():
    return torch.randn(ROW_COUNT, D, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def sae(x):
    sae = SAESpec(arch="topk", d_in=D, width=WIDTH, l0=3).build().requires_grad_(False)
    sae.initialise(x, torch.Generator().manual_seed(0))
    sae.groups[:3] = 0
    return sae


@pytest.fixture
def batch_sizes(monkeypatch):
    """The row count of each call of `SAE.encode`."""
    sizes, encode = [], ms.SAE.encode
    monkeypatch.setattr(ms.SAE, "encode", lambda sae, x: sizes.append(len(x)) or encode(sae, x))
    return sizes


def index_rows(sae, x, **options):
    return ms.index_latents(sae, x, progress=False, **options)


def test_latent_page_matches_dense_codes(sae, x):
    page, dense = index_rows(sae, x).build_page(5), sae.encode(x).to_dense()
    codes = dense[:, 5]
    assert page.rate == int((codes != 0).sum()) / ROW_COUNT
    assert [example.row for example in page.top] == codes.topk(len(page.top)).indices.tolist()
    expected_counts, _ = np.histogram(codes[codes != 0].double(), page.histogram.edges)
    assert page.histogram.counts == expected_counts.tolist()
    typical = [example for quartile in page.typical for example in quartile]
    values = [example.activation for example in typical]
    assert values == pytest.approx(codes[[example.row for example in typical]].tolist())
    assert values[0] >= codes[codes != 0].quantile(0.75) > codes[codes != 0].median() > values[-1]

    cosines = torch.cosine_similarity(sae.W_dec, sae.W_dec[5:6])
    assert [each.latent for each in page.neighbors] == cosines.topk(9).indices[1:].tolist()
    for each in page.neighbors:
        fires = dense[:, each.latent] != 0
        expected = cosines[each.latent], fires.float().mean(), fires[codes != 0].float().mean()
        actual = each.cosine, each.rate, each.cofiring
        assert actual == pytest.approx([float(value) for value in expected], abs=1e-5)
    assert (page.logits, page.tokens, page.notes) == (None, [], [])


def test_group_activation_is_the_norm_of_its_output(sae, x):
    page = index_rows(sae, x).build_page(group=0)
    norms = sae.decode_group(sae.encode(x), 0).norm(dim=1)
    assert page.active_count == (norms > 0).sum()
    expected = norms.topk(len(page.top)).values.tolist()
    assert [example.activation for example in page.top] == pytest.approx(expected, rel=1e-4)
    assert sorted(each.latent for each in page.members) == [0, 1, 2]
    assert all(each.latent > 2 for each in page.neighbors)
    assert sum(segment.fraction for segment in page.segments) == pytest.approx(1)


def test_dead_latent_and_dead_group_have_pages(sae, x):
    sae.encoder[:3], sae.W_dec[:3] = 0, 0
    index = index_rows(sae, x)
    for page in (index.build_page(0), index.build_page(group=0)):
        assert (page.rate, page.top, page.segments) == (0, [], [])
        assert "active on none" in page._repr_html_()


def test_sentence_pages_quote_the_sentences(sae, x, tmp_path):
    with write_shards(tmp_path / "rows", {"kind": "sentences", "model": "encoder"}) as writer:
        writer.add(x, {}, text=[f"Sentence {row}." for row in range(ROW_COUNT)])
        writer.finish()
    page = index_rows(sae, tmp_path / "rows").build_page(5)
    assert [each.token for each in page.top] == [f"Sentence {each.row}." for each in page.top]
    neighbor = page.neighbors[0]
    assert neighbor.texts == [f"Sentence {sae.encode(x).to_dense()[:, neighbor.latent].argmax()}."]
    assert (page.logits, page.notes) == (None, [])


def test_outliers_are_not_indexed(sae, x):
    x[7] = 1000 * sae.W_dec[5]
    page = index_rows(sae, x).build_page(5)
    assert 7 not in [example.row for example in page.top]
    assert page.notes == ["999 of 1,000 rows are indexed."]


def test_samples_limits_the_rows_to_spread_blocks(sae, x, batch_sizes):
    page = index_rows(sae, x, samples=500).build_page(5)
    assert sum(batch_sizes) == page.row_count == 512
    assert {example.row // 256 for example in page.top} == {0, 2}
    assert index_rows(sae, x).row_count == ROW_COUNT


def test_interrupted_build_resumes_after_the_last_shard(sae, x, batch_sizes, monkeypatch, tmp_path):
    expected = index_rows(sae, x, cache_directory=tmp_path / "other").build_page(5)
    write_tensors = code_store.write_tensors

    def write_and_interrupt(*arguments):
        write_tensors(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(code_store, "write_tensors", write_and_interrupt)
        index_rows(sae, x)
    batch_sizes.clear()
    assert index_rows(sae, x).build_page(5) == expected
    assert batch_sizes == [100] * 7
    assert index_rows(sae, x.clone()).build_page(5) == expected
    assert len(batch_sizes) == 7


def test_truncated_shard_is_encoded_again(sae, x):
    index = index_rows(sae, x)
    expected, path = index.build_page(5), sorted(index.directory.glob("codes-*"))[1]
    del index
    os.truncate(path, 100)
    assert index_rows(sae, x).build_page(5) == expected


def test_changed_weights_get_a_new_index(sae, x):
    before = index_rows(sae, x)
    expected = before.build_page(5)
    sae.encoder[5] *= -1
    sae.W_dec[5] *= -1
    assert index_rows(sae, x).build_page(5).top != expected.top
    assert before.build_page(5) == expected


def test_file_is_hashed_again_only_after_a_change(sae, x, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    np.save(path := tmp_path / "x.npy", x)
    directory, status = index_rows(sae, path).directory, path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(ArraySource, "scan")
        assert index_rows(sae, path).directory == directory
    x[123] = x[(x @ sae.W_dec[5]).argmax()] + sae.W_dec[5]
    np.save(path, x)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` would
    assert index_rows(sae, path).build_page(5).top[0].row == 123


def test_hash_of_a_recently_changed_file_is_not_stored(sae, x, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_TIMESTAMP_RESOLUTION_NS", 3600 * 10**9)
    np.save(path := tmp_path / "x.npy", x)
    index_rows(sae, path)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["codes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"subject": 1, "group": 0}, "exactly one"),
        ({"subject": -1}, "latents 0 to 15"),
        ({"subject": WIDTH}, "latents 0 to 15"),
        ({"subject": "5"}, "expected a latent's index"),
        ({"group": 1}, "not a label"),
    ],
)
def test_invalid_subject_is_a_user_error(sae, x, arguments, message):
    with pytest.raises(ms.UserError, match=message):
        index_rows(sae, x).build_page(**arguments)


def test_save_replaces_only_a_page(sae, x, tmp_path):
    index, path = index_rows(sae, x), tmp_path / "page.html"
    index.build_page(4).save(path)
    assert "Latent 5" in index.build_page(5).save(path).read_text("utf-8")
    path.write_text("notes")
    with pytest.raises(ms.UserError, match="already exists"):
        index.build_page(5).save(path)
    assert path.read_text() == "notes"


@pytest.mark.slow
def test_discovered_circle_is_divided_by_its_angle(tmp_path):
    manifolds = [{"shape": "circle", "rate": 0.3}]
    world = ms.load_world({"extends": "tiny", "manifolds": manifolds})
    sae, x = world.oracle_sae(), world.sample(3000).x
    (feature,) = ms.discover(sae, x).features.values()
    page = index_rows(sae, x).build_page(feature)
    assert (page.shape, page.is_cyclic, len(page.segments)) == ("circle", True, 12)
    assert page.active_count == feature.active(x).sum()
    angles = feature.coordinates(x[[segment.example.row for segment in page.segments]])[:, 0]
    assert (angles / (2 * torch.pi) % 1 * 12).floor().tolist() == list(range(12))

    paths = write_feature_pages(tmp_path / "out", sae, ArraySource.from_data(x), [feature])
    assert paths == {feature.name: f"pages/{page.file_name}"}
    assert page._repr_html_() in (tmp_path / "out" / paths[feature.name]).read_text("utf-8")
    assert write_feature_pages(tmp_path / "out", sae, world, [feature]) == {}

    sae.W_dec.data[feature.latents] = sae.W_dec.data[feature.latents].roll(1, 1)
    with pytest.raises(ms.UserError, match="another SAE"):
        index_rows(sae, x).build_page(feature)
