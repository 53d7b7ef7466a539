import io
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.data.tile_cache import cache_samples, measure_cache
from mitoray.geometry import nearest_distance
from mitoray.inference.candidates import Segmenter
from mitoray.inference.scanning import Scanner
from mitoray.networks.backbone import BackboneClassifier, BackboneNetwork
from mitoray.networks.config import BackboneConfig, SegmenterConfig
from mitoray.networks.segmenter import SegmenterNetwork
from mitoray.training import trainer
from mitoray.training.crops import CropSampler, Mixing, Sampling
from mitoray.training.loaders import Loaders
from mitoray.training.mining import Mining, choose_negatives, find_false_alarms
from mitoray.training.recipes import PAPERS_WEIGHTS, SEGMENTER_WEIGHTS, Recipe, choose_steps
from mitoray.training.run import Run
from tests.helpers import QUICK, geojson, lay_out, sample

SAMPLING = Sampling(SEGMENTER_WEIGHTS, (64, 0.5), 9.6, 1.5, 1.0)


class Checkpoints:
    """Keeps them in memory, and interrupts the training just before it would keep one more."""

    def __init__(self, most=None):
        self.kept, self.most = [], most

    def read(self):
        return self.kept[-1] if self.kept else None

    def write(self, content):
        if len(self.kept) == self.most:
            raise KeyboardInterrupt
        self.kept.append(content)


def make_task(samples, folder, **changes):
    torch.manual_seed(0)
    network = SegmenterNetwork(SegmenterConfig(encoder="test_resnet", channels=8))
    recipe = replace(Recipe(network, SAMPLING, 30, 4, 0.01, "adamw", Mining((15,))), **changes)
    return trainer.TrainingTask("", recipe, samples[2:], samples[:2], None, 0, "cpu", folder)


@pytest.fixture(scope="module")
def samples(fields):
    return read_folders(fields, None).samples


@pytest.fixture(scope="module")
def rasters(samples, tmp_path_factory):
    return cache_samples(samples, 0.5, tmp_path_factory.mktemp("tiles"), first=5)


@given(st.integers(0, 11), st.lists(st.integers(0, 191), min_size=4, max_size=4))
def test_the_tile_cache_returns_any_box_as_it_was(samples, rasters, index, edges):
    (left, top), (right, bottom) = np.sort(np.reshape(edges, (2, 2)), axis=0) + np.array([[0], [1]])
    expected = samples[index].read().at(0.5).pixels[top:bottom, left:right]
    assert np.array_equal(rasters[index].cut((left, top, right, bottom)).pixels, expected)


@pytest.mark.parametrize("mpp", [0.1, 0.4])
def test_the_tile_cache_takes_the_space_that_was_foretold(samples, tmp_path, mpp):
    cache_samples(samples, mpp, tmp_path)
    taken = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert taken == pytest.approx(measure_cache(samples, mpp), rel=1e-3)


def test_an_outline_trains_as_drawn_and_a_point_as_a_disc(tmp_path):
    bar = "mitosis", "Polygon", [[[20, 26], [60, 26], [62, 30], [60, 34], [20, 34], [18, 30]]]
    sampling, areas_um2 = replace(SAMPLING, weights={"mitoses": 1}, most_shrunk=1.2, shift_um=2), []
    for mark in bar, ("mitosis", "Point", [40, 30]):
        own = read_folders(lay_out(tmp_path, {"a.png": None, "a.geojson": geojson(mark)}), None)
        sampler = CropSampler(own.samples, cache_samples(own.samples, 0.5, tmp_path), sampling, 0)
        areas_um2.append(4 * sampler.draw_batch(0, range(32))[1].sum(axis=(1, 2)).mean())
    assert areas_um2 == pytest.approx([78, 38], rel=0.15)


def test_crops_mark_dark_cells_and_workers_together_draw_what_one_would(samples, rasters):
    sampler = CropSampler(samples, rasters, SAMPLING, 0)
    pixels, targets, known = sampler.draw_batch(7, range(64))
    brightness = pixels[:, 2::4, 2::4].mean(axis=-1)
    assert brightness[targets & known].mean() < brightness[~targets & known].mean() - 20
    assert np.array_equal(sampler.draw_batch(7, range(1, 64, 2))[0], pixels[1::2])


def test_loader_processes_draw_what_a_thread_does(samples, rasters):
    sampler = CropSampler(samples, rasters, replace(SAMPLING, mixing=Mixing()), 0)
    tasks = [(step, range(4)) for step in range(9)]
    with Loaders(sampler, 1) as thread, Loaders(sampler, 2) as processes:
        pairs = zip(
            *(own.map(CropSampler.draw_batch, tasks) for own in (thread, processes)), strict=True
        )
        assert [np.array_equal(one[0], other[0]) for one, other in pairs] == [True] * 9


def test_mining_keeps_the_worst_false_alarms_and_never_a_mitosis(samples, rasters):
    sampler = CropSampler(samples, rasters, SAMPLING, 0)
    darkness = Segmenter(lambda x: 12 - x[:, 2::4, 2::4, 0] / np.float32(10), SegmenterConfig())
    found = np.vstack([find_false_alarms(sampler, Scanner(darkness), i) for i in range(12)])
    mined = choose_negatives(sampler, found, None, Mining())["false alarms"]
    assert len(found) > len(mined) == 4 * len(sampler.fixed["mitoses"])
    assert mined[0].tolist() == found[found[:, 3].argmax(), :3].tolist()
    for index, x, y in mined:
        assert nearest_distance(np.array([[x, y]]), samples[int(index)].positives_um) > 7.5


def test_mining_scans_every_training_image_and_none_for_validation(samples, tmp_path, monkeypatch):
    scanned, find = [], find_false_alarms

    def watch(sampler, scanner, index):
        scanned.append(sampler.samples[index])
        return find(sampler, scanner, index)

    monkeypatch.setattr(trainer, "find_false_alarms", watch)
    make_task(samples, tmp_path, steps=16)(Checkpoints())
    assert sorted(map(samples.index, scanned)) == list(range(2, 12))
    assert not tmp_path.exists()


def test_an_interrupted_training_resumes_and_ends_as_an_unbroken_one(
    samples, tmp_path, monkeypatch
):
    assert trainer.CHECKPOINT_EVERY <= 200
    monkeypatch.setattr(trainer, "CHECKPOINT_EVERY", 10)
    make_task(samples, tmp_path)(unbroken := Checkpoints())
    with pytest.raises(KeyboardInterrupt):
        make_task(samples, tmp_path)(broken := Checkpoints(most=3))
    broken.most = None
    make_task(samples, tmp_path)(broken)
    assert list(map(trainer.count_steps, broken.kept)) == [10, 15, 20, 30]
    first, second = (torch.load(io.BytesIO(own.kept[-1])) for own in (unbroken, broken))
    assert first["validation"] == second["validation"] != []
    assert all(value.equal(second["network"][key]) for key, value in first["network"].items())


@pytest.mark.slow
def test_a_repeated_command_goes_on_from_the_runs_checkpoint(fields, tmp_path, monkeypatch, caplog):
    steps, take_step = [], trainer._Trainer._take_step

    def interrupt_once(self, model, step, batch):
        steps.append(step)
        if len(steps) == 26:
            raise KeyboardInterrupt
        return take_step(self, model, step, batch)

    monkeypatch.setattr(trainer._Trainer, "_take_step", interrupt_once)
    settings = QUICK | {"segmenter.steps": 40}
    with pytest.raises(KeyboardInterrupt):
        mitoray.train(fields, out=tmp_path, set=settings)
    mitoray.train(fields, out=tmp_path, set=settings)
    assert steps == [*range(26), *range(20, 40)]
    assert "Resuming the segmenter at step 20" in caplog.text
    assert not [*tmp_path.rglob("checkpoint.pt"), *tmp_path.rglob("*.tiles")]


@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_backbone_learns_from_patches(patches, tmp_path, monkeypatch, bfloat16):
    monkeypatch.setattr(trainer, "gains_from_bfloat16", lambda _: bfloat16)
    torch.manual_seed(0)
    network = BackboneClassifier(
        BackboneNetwork(BackboneConfig(name="test_resnet", patch_px=48)), 0
    )
    kinds = set()
    network.register_forward_hook(lambda *arguments: kinds.add(arguments[-1].dtype))
    sampling = Sampling(PAPERS_WEIGHTS, (48, 0.25), 1, 1.2, 0.5, dense=False)
    recipe = {
        "network": network,
        "sampling": sampling,
        "mining": Mining(),
        "steps": 60,
        "batch_size": 16,
    }
    task = make_task(read_folders(patches, None).samples, tmp_path, **recipe)
    task(checkpoints := Checkpoints())
    curve = task.finish(checkpoints.read())
    assert np.mean(curve.loss[-10:]) < np.mean(curve.loss[:5]) / 2
    assert kinds == {torch.bfloat16 if bfloat16 else torch.float32}


def test_a_diverged_training_is_named(samples, tmp_path):
    with pytest.raises(MitorayError, match="Lower the learning_rate"):
        make_task(samples, tmp_path, learning_rate=1e30)(Checkpoints())


def test_steps_follow_the_data_unless_they_are_set():
    few, many = ([sample(mitoses=[(0, 0)] * 25)] * fields for fields in (4, 400))
    assert 1500 < choose_steps("auto", few) < 2500
    assert choose_steps("auto", many) > 20_000
    assert choose_steps(7, many) == 7


def test_a_runs_curves_hold_the_loss_on_cases_that_the_segmenter_never_saw(run):
    record = Run(run).record()
    assert [step for step, _ in record.curves["Segmenter"].validation] == [60, 100, 120]
    assert sum(field in record.validation for field in record.training.samples) == 3


def test_too_little_disk_is_refused_before_any_work(fields, tmp_path, monkeypatch):
    needed = 1e9 * mitoray.inspect(fields).disk_gb
    monkeypatch.setattr(shutil, "disk_usage", Mock(return_value=Mock(free=0.99 * needed)))
    with pytest.raises(MitorayError, match=r"run: has 0.05 GB free, and training needs about"):
        mitoray.train(fields, out=tmp_path / "run")
    assert not list(Path(tmp_path).iterdir())
