import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from mitoray import MitorayError
from mitoray.networks.backbone import BackboneNetwork, CentrePool
from mitoray.networks.config import BackboneConfig
from mitoray.networks.engines import open_in_onnx_runtime
from mitoray.networks.torch_support import export, open_in_torch, rebuild_network


def noise(count, side):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "weights", "width"),
    [
        ({"name": "resnet50.a1_in1k"}, "random", 512 + 1024),
        ({"name": "hf-hub:timm/resnet18.a1_in1k", "pool_um": (8, 16)}, "pretrained", 768),
        ({"name": "legacy_xception", "neck": True}, "random", 256 + 728 + 128),
        ({"name": "test_vit", "arguments": {"patch_size": 14}}, "random", 128),
        ({"name": "test_vit", "arguments": {"mlp_layer": "SwiGLUPacked"}}, "random", 128),
        ({"name": "swin_tiny_patch4_window7_224"}, "random", 192 + 384),
    ],
)
def test_a_stored_backbone_gives_the_same_features_in_onnx_and_torch(settings, weights, width):
    network = BackboneNetwork(BackboneConfig(**settings), weights)
    shape = BackboneConfig.model_validate_json(network.config.model_dump_json())
    assert ":" not in shape.name  # it opens again without the hub
    pixels = noise(3, shape.patch_px)
    expected = open_in_torch(network, "cpu")(pixels)
    assert expected.shape == (3, width) == (3, network.width)
    stored = export(network, shape.patch_px, any_size=False)
    in_torch = open_in_torch(rebuild_network(shape, stored["safetensors"]), "cpu")
    for run in open_in_onnx_runtime(stored["onnx"]), in_torch:
        assert np.abs(run(pixels) - expected).max() < 1e-3 * np.abs(expected).max()


def test_local_weights_are_used_whole_or_refused(tmp_path):
    state, file = timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors"
    safetensors.torch.save_file(state, file)
    config = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.1] * 3, "std": [1] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name, weights in ("test_resnet", str(file)), (f"local-dir:{tmp_path}", "pretrained"):
        network = BackboneNetwork(BackboneConfig(name=name), weights)
        assert network.body.state_dict()["conv1.0.weight"].equal(state["conv1.0.weight"])
    assert network.normalise.mean.flatten().tolist() == [25.5] * 3
    safetensors.torch.save_file({f"module.x.{key}": value for key, value in state.items()}, file)
    with pytest.raises(MitorayError, match="lacks"):
        BackboneNetwork(BackboneConfig(name="test_resnet"), str(file))


def test_pooling_covers_the_centre_or_everything():
    level = torch.arange(16.0).square().view(1, 1, 4, 4)
    expected = [level[0, 0, 1:3, 1:3].mean().item(), level.mean().item()]
    assert CentrePool(4, [0.5, 9])(level)[0].tolist() == pytest.approx(expected)
