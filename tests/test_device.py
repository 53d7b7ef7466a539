"""Faults that only strike on a GPU, each shown on the CPU by watching what torch is asked to do."""

import _json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch._native.ops.bmm_outer_product.triton_impl import _is_outer_product
from torch.optim import swa_utils
from torch.utils._python_dispatch import TorchDispatchMode

import mitoray
from mitoray import MitorayError
from mitoray.classifiers.dbn import RBM
from mitoray.classifiers.kinds import ClassifierSettings, make_learner
from mitoray.device import find_gpu_fault
from mitoray.inference.pipeline import Pipeline
from mitoray.networks.backbone import BackboneNetwork
from mitoray.networks.config import BackboneConfig, SegmenterConfig
from mitoray.networks.segmenter import SegmenterNetwork
from mitoray.networks.torch_support import training_pass
from tests.helpers import QUICK, cli, edit_bundle
from tests.synthetic import draw_field

without_gpu = pytest.mark.skipif(not find_gpu_fault(), reason="this machine has a GPU that works")


class Kernels(TorchDispatchMode):
    """Records each kernel's name and arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.overloadpacket.__name__, args))
        return func(*args, **(kwargs or {}))

    def arguments_of(self, name):
        return [args for called, args in self.calls if called == name]


def kernels_of_a_step(network):
    network.train().to(memory_format=torch.channels_last)
    with Kernels() as kernels:
        with training_pass("cpu:0"):
            output = network(torch.zeros(2, 96, 96, 3, dtype=torch.uint8))
        output.sum().backward()
    return kernels


def test_weights_are_averaged_in_the_way_that_torch_takes_on_a_gpu(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(swa_utils, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert mitoray.train(fields, out=tmp_path, set=QUICK | {"segmenter.steps": 30}).model


@pytest.mark.parametrize("pool_um", [(8,), (4, 8)])
def test_fine_tuning_needs_no_kernel_that_triton_must_compile(pool_um):
    shape = BackboneConfig(name="test_resnet", patch_px=96, pool_um=pool_um, neck=True)
    kernels = kernels_of_a_step(BackboneNetwork(shape))
    assert kernels.arguments_of("convolution_backward")
    assert not any(_is_outer_product(*args) for args in kernels.arguments_of("bmm"))


@pytest.mark.parametrize(
    "build",
    [
        lambda: SegmenterNetwork(SegmenterConfig()),
        lambda: BackboneNetwork(BackboneConfig(name="inception_v3", patch_px=96)),
    ],
)
def test_no_average_pool_takes_its_gradient_channels_last(build):
    pooled = [args[1] for args in kernels_of_a_step(build()).arguments_of("avg_pool2d_backward")]
    assert pooled and all(tensor.is_contiguous() for tensor in pooled)


def test_a_diverged_machine_reaches_no_kernel_that_asserts():
    rbm = RBM(torch.full((4, 3), torch.nan), torch.zeros(4), torch.zeros(3), gaussian=False)
    rbm.learn(torch.ones(2, 4), 0.1, torch.Generator())
    assert rbm.weights.isnan().all()


def test_a_gpus_networks_meet_one_thread_each_and_few_shapes(run, monkeypatch):
    seen, forward = set(), SegmenterNetwork.forward
    batches, embed = set(), BackboneNetwork.forward

    def segment(network, pixels):
        seen.add((threading.current_thread(), pixels.shape))
        return forward(network, pixels)

    monkeypatch.setattr(SegmenterNetwork, "forward", segment)
    monkeypatch.setattr(BackboneNetwork, "forward", lambda n, p: batches.add(len(p)) or embed(n, p))
    pipeline = Pipeline(edit_bundle(run, {"inference.tile_px": 272}), "cpu:0").open()
    tissue = np.tile(draw_field(np.random.default_rng(0), 512, 12)[0], (1, 4, 1))
    for rows in 100, 300, 500:
        pixels = np.full_like(tissue, 245)
        pixels[:rows] = tissue[:rows]
        assert pipeline.detect(pixels, 0.25).tissue_mm2
    threads, shapes = map(set, zip(*seen, strict=True))
    assert (len(threads), len(shapes)) == (1, 2)
    assert len(batches) > 1 and batches <= {1, 2, 4, 8, 16, 32}


@without_gpu
@pytest.mark.filterwarnings("ignore:.*GPU")
def test_xgboost_does_not_move_to_the_cpu_in_silence():
    trees = make_learner("xgboost", lambda: np.eye(20), np.arange(20) < 9, "cuda", 1)
    with pytest.raises(MitorayError, match="XGBoost cannot use the GPU"):
        trees.fit(ClassifierSettings().untuned("xgboost"), np.ones(20), 0)


@without_gpu
def test_every_verb_refuses_a_gpu_that_is_not_there(own_run, fields, field, tmp_path):
    out = tmp_path / "out"
    for verb, arguments, options in [
        (mitoray.train, [fields], {"out": out, "set": QUICK}),
        (mitoray.tune, [own_run], {}),
        (mitoray.evaluate, [own_run, fields], {}),
        (mitoray.calibrate, [own_run, fields], {"out": out}),
        (mitoray.review, [own_run], {"out": out}),
        (mitoray.classify, [own_run, field], {}),
        (mitoray.serve, [own_run], {"port": 0}),
        (mitoray.load, [own_run], {}),
        (mitoray.detect, [own_run, field], {"out": out}),
    ]:
        with pytest.raises(MitorayError, match=r"none can be used \(.*\).* --device cpu"):
            verb(*arguments, **options, device="cuda")
        with pytest.raises(MitorayError, match="no device 'gpu'"):
            verb(*arguments, **options, device="gpu")
    assert not out.exists()


@without_gpu
def test_a_driver_that_torch_cannot_use_is_named_before_the_cpu_takes_over(run, field, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(_json.__file__)
    broken = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    broken.pop("CUDA_VISIBLE_DEVICES", None)
    result = cli("detect", run, field, "--out", tmp_path / "out", env=broken)
    assert result.returncode == 0
    assert "GPU cannot be used" in result.stderr and "Device: cpu" in result.stderr


def test_a_containers_quota_limits_the_threads():
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    quota = (
        'mount -t tmpfs none /sys/fs/cgroup && echo 100000 100000 >/sys/fs/cgroup/cpu.max && "$@"'
    )
    count = "from mitoray.device import cpu_count; print(cpu_count())"
    command = [*own_mounts, "sh", "-c", quota, "sh", sys.executable, "-c", count]
    assert subprocess.check_output(command, text=True).strip() == "1"
