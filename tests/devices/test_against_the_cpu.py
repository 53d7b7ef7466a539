import copy
import shutil
from functools import cache

import httpx
import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.metrics import roc_auc_score

import mitoray
from mitoray.classifiers.kinds import ClassifierSettings, load_scorer, make_learner
from mitoray.geometry import nearest_distance
from mitoray.inference.bundle import open_bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.networks.backbone import BackboneNetwork
from mitoray.networks.config import BackboneConfig, SegmenterConfig
from mitoray.networks.segmenter import SegmenterNetwork
from mitoray.networks.torch_support import training_pass
from mitoray.training.config import PRESETS
from tests.helpers import OWN_LOGIT, QUICK, places, write_slide
from tests.synthetic import draw_field

pytestmark = pytest.mark.slow

SETTINGS = {
    "default": QUICK,
    "thorough": QUICK | OWN_LOGIT,
    "ahbatl": QUICK | {"finetune.epochs": 2, "segmenter.batch_size": 8},
    "mnsc": QUICK
    | {"finetune.epochs": 2, "backbone.name": "legacy_xception", "backbone.layers": [2]},
}


@pytest.fixture(scope="module")
def trained(data, timed):
    @cache
    def train(preset, device):
        out = data / f"{preset}-{device}"
        with timed(f"Training {preset}", device):
            options = {"preset": preset, "set": SETTINGS[preset], "device": device}
            return mitoray.train(data / "train", test=data / "test", out=out, **options)

    return train


@pytest.fixture(scope="module")
def slides(data):
    pixels = np.tile(draw_field(np.random.default_rng(50), 512, 4)[0], (5, 9, 1))
    return [write_slide(data / f"slides/{n}.svs", pixels[: 2560 - 512 * n]) for n in range(2)]


def assert_same_cells(found, expected):
    """Half precision may tip a cell that lies at the threshold."""
    assert expected.count > 0
    assert abs(found.count - expected.count) <= 0.03 * expected.count + 1
    assert np.mean(nearest_distance(places(expected), places(found)) < 2) > 0.9


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_learns_as_on_the_cpu(trained, device, preset):
    own, reference = (trained(preset, name).quality for name in (device, "cpu"))
    assert own.average_precision > max(0.7, reference.average_precision - 0.15)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SegmenterNetwork(SegmenterConfig(name="lean")),
        lambda: SegmenterNetwork(SegmenterConfig(name="unet")),
        lambda: SegmenterNetwork(SegmenterConfig(name="pspnet")),
        lambda: BackboneNetwork(BackboneConfig(patch_px=96)),
        lambda: BackboneNetwork(BackboneConfig(name="legacy_xception", patch_px=96, neck=True)),
    ],
    ids=["lean", "unet", "pspnet", "resnet50", "xception"],
)
def test_the_real_networks_have_the_cpus_gradients(build, torch_device):
    """In double precision, which autocast leaves alone, so that any gap is a fault."""
    torch.manual_seed(0)
    network, pixels = build().double().eval(), torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8)
    gradients = []
    for device in "cpu", torch_device:
        own = copy.deepcopy(network).to(device, memory_format=torch.channels_last)
        with training_pass(device):
            output = own(pixels.to(device))
        output.square().sum().backward()
        gradients.append([p.grad.cpu() for p in own.parameters() if p.grad is not None])
    for expected, found in zip(*gradients, strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-12


@pytest.mark.parametrize("kind", ["xgboost", "dbn"])
def test_each_classifier_scores_as_on_the_cpu(kind, device, timed):
    rows, labels = make_classification(4000, 384, n_informative=12, class_sep=2, random_state=0)
    rows, labels, scores = rows.astype(np.float32), labels.astype(bool), {}
    for name in dict.fromkeys((device, "cpu")):
        with timed(f"Fitting {kind} to 3,000 x 384", name):
            own = make_learner(kind, lambda: rows[:3000], labels[:3000], name, 2)
            model = own.fit(ClassifierSettings().untuned(kind), np.ones(3000), seed=0)
        scores[name] = roc_auc_score(labels[3000:], load_scorer(kind, model, 1)(rows[3000:]))
    assert scores[device] > max(0.85, scores["cpu"] - 0.03)


def test_a_slide_gives_the_cpus_detections(trained, device, torch_device, slides, timed):
    bundle, results = open_bundle(trained("thorough", device).run), []
    for name in torch_device, "cpu":
        pipeline = Pipeline(bundle, name).open()
        with timed("Detecting in 0.7 mm²", name):
            results.append(pipeline.detect(slides[0]))
    assert_same_cells(*results)


def test_detect_spreads_slides_over_the_gpus(trained, device, slides, tmp_path):
    run = trained("default", device).run
    batch = mitoray.detect(run, slides, out=tmp_path, device=device)
    for slide in slides:
        assert_same_cells(batch.results[slide], mitoray.load(run, "cpu").detect(slide))


@pytest.mark.ray
def test_several_workers_share_the_device(trained, device, data, timed):
    run = shutil.copytree(trained("default", device).run, data / "shared")
    settings = {"resources.workers": 2, "classifier.copies": 2}
    with timed("Features and 2 x 4 trials on 2 workers", device):
        options = {"searcher": "cboa", "classifier": "ensemble", "trials": 4, "device": device}
        status = mitoray.train(config=run / "config.yaml", out=run, set=settings, **options)
    assert (status.trials, status.failed_trials) == (8, 0)
    reference = mitoray.evaluate(run, data / "test", device="cpu")
    assert status.quality.average_precision == pytest.approx(reference.average_precision, abs=0.05)


@pytest.mark.ray
def test_two_workers_train_one_network(trained, device, data, timed):
    if device != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs; the cluster's tests do this on CPUs")
    options = {"test": data / "test", "set": QUICK | {"resources.train_workers": 2}}
    with timed("Training default on 2 workers", device):
        status = mitoray.train(data / "train", out=data / "together", device=device, **options)
    alone = trained("default", "cpu").quality
    assert status.quality.average_precision > alone.average_precision - 0.15


@pytest.mark.ray
def test_the_service_answers_as_the_cpu_does(trained, device, data, timed):
    run, field = trained("thorough", device).run, data / "test/case07/case07_0.png"
    expected = mitoray.load(run, "cpu").detect(field, 0.25)
    upload = {"files": {"file": field.read_bytes()}, "data": {"mpp": 0.25}}
    with (
        mitoray.service(run, port=0, device=device) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        assert set(client.get("/v1/model").json()["devices"].values()) == {device}
        with timed("Serving 20 fields", device):
            answers = [client.post("/v1/detect", **upload) for _ in range(20)]
    assert_same_cells(type(expected).model_validate(answers[-1].json()), expected)
