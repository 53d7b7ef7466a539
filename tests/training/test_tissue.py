"""Training from patches of mitoses and folders of plain tissue."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Tissue
from mitoray.data.tile_cache import cache_samples
from mitoray.inference.bundle import open_bundle
from mitoray.training import crops
from mitoray.training.crops import CropSampler, Mixing, Sampling
from mitoray.training.mining import Mining, choose_negatives
from mitoray.training.plan import make_plan
from mitoray.training.recipes import BACKBONE_MIXING, BACKBONE_WEIGHTS, SEGMENTER_WEIGHTS
from tests.helpers import OWN_LOGIT, QUICK, write_image, write_patches, write_tissue


@pytest.fixture(scope="module")
def tissue(tmp_path_factory):
    return write_tissue(tmp_path_factory.mktemp("tissue"))


@pytest.fixture(scope="module")
def mitoses(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("mitoses"), range(10), ["mitosis"], side_px=128)


@pytest.fixture(scope="module")
def sampler(mitoses, tissue, tmp_path_factory):
    samples = read_folders([tissue, mitoses], None, for_training=True).samples
    rasters = cache_samples(samples, 0.5, tmp_path_factory.mktemp("tiles"))
    sampling = Sampling(SEGMENTER_WEIGHTS, (64, 0.5), 9.6, 1.3, 0.5, mixing=Mixing())
    return CropSampler(samples, rasters, sampling, 0)


def test_only_large_images_with_nothing_beside_them_are_tissue(mitoses, tissue, run, tmp_path):
    summary = mitoray.inspect([mitoses, tissue])
    assert (summary.unlabelled, summary.fields, summary.patches) == (8, 0, 60)

    with_table = shutil.copytree(tissue, tmp_path / "with_table")
    (with_table / "marks.xlsx").write_bytes(b"PK")
    write_image(tmp_path / "small/cell.png")
    for folder in with_table, tmp_path / "small":
        with pytest.raises(MitorayError, match="has no annotations"):
            mitoray.inspect([mitoses, folder], mpp=0.25)
    for refuse in (
        lambda: mitoray.inspect(tissue),
        lambda: mitoray.evaluate(run, tissue),
        lambda: mitoray.train(mitoses, test=tissue, out=tmp_path / "run"),
    ):
        with pytest.raises(MitorayError, match="has no annotations"):
            refuse()


def test_the_papers_presets_say_that_they_need_fields(mitoses, tissue):
    with pytest.raises(MitorayError, match="has no annotated fields"):
        make_plan({"preset": "ahbatl", "data": [{"path": mitoses}, {"path": tissue}]})


def test_a_cell_that_looks_like_a_mitosis_is_never_taught_as_background(sampler):
    assert isinstance(sampler.samples[0], Tissue)
    logits = np.linspace(-10, 10, 201)
    rows = np.c_[np.zeros(201), logits, logits, logits]
    mined = choose_negatives(sampler, rows, np.linspace(0, 10, 11), Mining())
    assert mined["tissue"][:, 1].max() <= 3 < mined["suspects"][:, 1].min()
    assert mined["likely mitoses"][:, 1].min() > 5
    assert np.median(mined["tissue"][:, 1]) > 1  # an even draw would give -3.5

    centre = np.array([[0, 60.0, 60.0]])
    plain = replace(sampler.sampling, weights={"tissue": 1}, shift_um=0, mixing=None)
    own = CropSampler(sampler.samples, sampler.rasters, plain, 0)
    own.mined = {"tissue": centre, "suspects": centre}
    known = own.draw_batch(0, range(8))[2]
    assert not known[:, 7:9, 7:9].any() and known[:, 0].all()


def test_a_pasted_mitosis_keeps_its_target(sampler):
    mixing = Mixing(recoloured_share=1, pasted_share=1)
    sampling = replace(sampler.sampling, weights={"positive patches": 1}, mixing=mixing)
    own = CropSampler(sampler.samples, sampler.rasters, sampling, 0)
    pixels, targets, known = own.draw_batch(0, range(64))
    brightness = pixels[:, 2::4, 2::4].mean(axis=-1)
    assert (targets & known).any(axis=(1, 2)).all()
    assert brightness[targets & known].mean() < brightness[~targets & known].mean() - 20


def test_the_backbones_mitoses_are_softened_more_often_than_other_cells(sampler, monkeypatch):
    shares = []
    monkeypatch.setattr(
        crops, "vary_scanner", lambda p, _, __, share, ___: shares.append(share) or p
    )
    sampling = Sampling(BACKBONE_WEIGHTS, (32, 0.5), 1, 1.2, 1, dense=False, mixing=BACKBONE_MIXING)
    targets = CropSampler(sampler.samples, sampler.rasters, sampling, 0).draw_batch(0, range(32))[1]
    assert set(zip(targets[:, 0].tolist(), shares, strict=True)) == {(True, 0.6), (False, 0.3)}


def test_a_heads_targets_are_known_only_for_cells_of_its_classes(sampler):
    heads = [["other", "mitosis"], ["a", "b"]]
    sampling = Sampling(BACKBONE_WEIGHTS, (32, 0.5), 1, 1.2, 1, dense=False, heads=heads)
    own = CropSampler(sampler.samples, sampler.rasters, sampling, 0)
    _, targets, known = own.draw_batch(0, range(64))
    assert set(map(tuple, np.c_[targets, known].astype(int).tolist())) == {
        (1, 0, 1, 0, 0, 1, 1, 1, 0, 0),
        (0, 0, 0, 0, 0, 1, 0, 0, 0, 0),
    }


@pytest.mark.slow
def test_a_detector_needs_no_annotated_field(mitoses, tissue, unseen, tmp_path):
    settings = QUICK | OWN_LOGIT | {"segmenter.steps": 200, "finetune.steps": 150}
    status = mitoray.train([mitoses, tissue], test=unseen, out=tmp_path, set=settings)
    assert status.quality.average_precision > 0.7
    assert "set by recall alone" in status.notes[0]
    assert "times the backbone" in status.report.read_text()
    with pytest.raises(MitorayError, match="too few annotated images"):
        mitoray.tune(tmp_path)


@pytest.mark.slow
def test_extra_patches_train_the_backbone_and_the_run_tunes_without_them(
    fields, unseen, mitoses, tmp_path
):
    extra, out = shutil.copytree(mitoses, tmp_path / "extra"), tmp_path / "run"
    status = mitoray.train([fields, extra], test=unseen, out=out, set=QUICK | OWN_LOGIT)
    assert status.quality.f1 > 0.7
    assert mitoray.evaluate(out, unseen).tp == status.quality.tp
    manifest = open_bundle(out).manifest
    assert (len(manifest.references), manifest.ensemble.network_weights["backbone"]) == (2, 1)
    shutil.rmtree(extra)
    assert mitoray.tune(out, classifier="dbn", searcher="none").trials == 2
