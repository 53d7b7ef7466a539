import numpy as np
import pytest
import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch.nn import functional

from mitoray.inference.candidates import Segmenter, find_peaks
from mitoray.io.images import Image
from mitoray.networks.config import SegmenterConfig
from mitoray.networks.engines import open_in_onnx_runtime
from mitoray.networks.segmenter import (
    AttentionGate,
    LocalSqueezeExcite,
    MaxPyramid,
    SegmenterNetwork,
)
from mitoray.networks.torch_support import export, open_in_torch


@pytest.mark.parametrize("name", ["lean", "unet", "pspnet"])
def test_onnx_equals_torch_and_tiles_leave_no_seam(name):
    torch.manual_seed(0)
    shape = SegmenterConfig(name=name)
    network = SegmenterNetwork(shape, "pretrained")
    image = Image(np.random.default_rng(0).integers(0, 256, (90, 1001, 3), np.uint8), 0.5)
    whole = Segmenter(open_in_torch(network, "cpu"), shape).map_logits(image)
    assert whole.shape == (23, 251)
    run = open_in_onnx_runtime(export(network, shape.patch_size[0], any_size=True)["onnx"])
    margin = shape.margin_px
    tile = Segmenter(run, shape).map_logits(
        Image(image.pixels[:, 288 - margin : 576 + margin], 0.5)
    )
    core = tile[:, margin // 4 : -margin // 4]
    assert np.abs(core - whole[:, 72:144]).max() < 0.02 * np.ptp(whole)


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
    points_um, heights = find_peaks(logits, 2.0, threshold=-3, spacing_um=6)
    assert points_um == pytest.approx(np.array([[10, 21], [41, 51]]), abs=0.2)
    assert heights.tolist() == [5, -1]


@pytest.mark.parametrize("cell", [1, 2])
def test_squeeze_and_excite_gates_by_the_mean_of_a_neighbourhood(cell):
    torch.manual_seed(0)
    block, x = LocalSqueezeExcite(SqueezeExcite(8), cell), torch.randn(2, 8, 8, 12)
    means = functional.avg_pool2d(x, 3 * cell, cell, cell, count_include_pad=False)
    gates = functional.interpolate(block.excite(means), scale_factor=cell)
    assert torch.allclose(block(x), x * gates, atol=1e-6)
