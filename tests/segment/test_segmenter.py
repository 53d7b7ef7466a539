import numpy as np
import pytest
import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch.nn import functional

from mitoray.api.inspection import read_data
from mitoray.geometry import nearest_distance
from mitoray.inference import candidates
from mitoray.inference.candidates import Segmenter, peaks
from mitoray.io.images import Image
from mitoray.models.config import SegmenterConfig, SegmenterSettings
from mitoray.models.engines import onnx_runner
from mitoray.models.segmenter import AttentionGate, LocalSqueezeExcite, MaxPyramid, SegmenterNetwork
from mitoray.models.torch_support import export, torch_runner
from mitoray.training.crops import CropSource
from tests.helpers import geojson, lay_out


@pytest.mark.parametrize("name", ["lean", "unet", "pspnet"])
def test_onnx_equals_torch_and_tiles_leave_no_seam(name, monkeypatch):
    torch.manual_seed(0)
    shape = SegmenterConfig(name=name)
    network = SegmenterNetwork(shape, "pretrained")
    image = Image(np.random.default_rng(0).integers(0, 256, (90, 1001, 3), np.uint8), 0.5)
    whole = Segmenter(torch_runner(network, "cpu"), shape).logit_map(image)
    assert whole.shape == (23, 251)
    monkeypatch.setattr(candidates, "TILE_PX", 288)
    run = onnx_runner(export(network, shape.crop_px, any_size=True)["onnx"])
    tiled = Segmenter(run, shape).logit_map(image)
    assert np.abs(tiled - whole).max() < 0.02 * np.ptp(whole)


def test_the_pyramid_max_pools_a_crop_to_1_2_and_6_bins_behind_three_gates():
    pyramid, seen = MaxPyramid(4, 4).eval(), []
    for branch in pyramid.branches:
        branch.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    x = torch.randn(1, 4, 6, 6)
    pyramid(x)
    for pooled, bins in zip(seen, (1, 2, 6), strict=True):
        assert pooled.equal(torch.nn.functional.adaptive_max_pool2d(x, bins))
    network = SegmenterNetwork(SegmenterConfig(name="pspnet", encoder="test_resnet"))
    assert sum(isinstance(part, AttentionGate) for part in network.modules()) == 3
    network(torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8)).square().sum().backward()
    assert all(weights.grad.abs().sum() > 0 for weights in network.decoder.parameters())


def test_peaks_are_placed_between_cells_and_thinned():
    logits = np.full((30, 30), -20, np.float32)
    logits[10, 4:6] = 5
    logits[10, 7] = -2  # a weaker peak, 5 µm away
    logits[25, 20] = -1
    found = peaks(logits, 2.0, cut=-3)
    assert found.points_um == pytest.approx(np.array([[10, 21], [41, 51]]), abs=0.2)
    assert found.logits.tolist() == [5, -1]


def test_an_outline_trains_as_drawn_and_a_point_as_a_disc(tmp_path):
    bar = "mitosis", "Polygon", [[[20, 26], [60, 26], [62, 30], [60, 34], [20, 34], [18, 30]]]
    areas_um2 = []
    for mark in bar, ("mitosis", "Point", [40, 30]):
        samples = read_data(
            lay_out(tmp_path, {"a.png": None, "a.geojson": geojson(mark)}), None
        ).samples
        crops = CropSource(samples, SegmenterSettings(), np.random.default_rng(0))
        crops.places = {"mitoses": crops.places["mitoses"]}
        areas_um2.append(4 * crops.batch()[1].sum(axis=(1, 2)).mean())
    assert areas_um2 == pytest.approx([78, 38], rel=0.15)


def test_crops_mark_dark_cells_and_mining_never_takes_a_mitosis(fields):
    samples = read_data(fields, None).samples
    crops = CropSource(samples, SegmenterSettings(batch_size=64), np.random.default_rng(0))
    pixels, targets, known = crops.batch()
    brightness = pixels[:, 2::4, 2::4].mean(axis=-1)
    assert brightness[targets & known].mean() < brightness[~targets & known].mean() - 20
    darkness = Segmenter(lambda x: 12 - x[:, 2::4, 2::4, 0] / np.float32(10), SegmenterConfig())
    crops.mine(darkness)
    assert len(crops.places["false alarms"]) > 20
    for index, x, y in crops.places["false alarms"]:
        assert nearest_distance(np.array([[x, y]]), samples[int(index)].mitoses_um) > 7.5


@pytest.mark.parametrize("cell", [1, 2])
def test_squeeze_and_excite_gates_by_the_mean_of_a_neighbourhood(cell):
    torch.manual_seed(0)
    block, x = LocalSqueezeExcite(SqueezeExcite(8), cell), torch.randn(2, 8, 8, 12)
    means = functional.avg_pool2d(x, 3 * cell, cell, cell, count_include_pad=False)
    gates = functional.interpolate(block.excite(means), scale_factor=cell)
    assert torch.allclose(block(x), x * gates, atol=1e-6)
