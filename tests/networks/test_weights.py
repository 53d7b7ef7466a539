"""Xception's weights are not on the hub. Random ones stand in for them here."""

import functools
import os
import re
import runpy
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from mitoray.inference.bundle import open_bundle
from tests.helpers import cli, set_flags

pytestmark = pytest.mark.slow

XCEPTION = "legacy_xception.tf_in1k"
SCRIPT = Path(__file__).parents[2] / "jobs/fetch_weights.py"


def train_offline(patches, tmp_path):
    places = {"HF_HUB_CACHE": str(tmp_path / "weights"), "TORCH_HOME": str(tmp_path / "torch")}
    quick = {"finetune.epochs": 1, "finetune.learning_rate": "1.0e-9", "backbone.orientations": 1}
    flags = "--preset=mnsc", "--searcher=none", *set_flags(quick | {"backbone.layers": [1]})
    offline = os.environ | places | {"HF_HUB_OFFLINE": "1"}
    return cli("train", patches, "--out", tmp_path / "run", *flags, env=offline)


def test_without_its_weights_mnsc_names_the_host_that_has_them(patches, tmp_path):
    (line,) = train_offline(patches, tmp_path).stderr.splitlines()
    assert "connection to github.com" in line and "huggingface" not in line


def test_mnsc_trains_offline_from_what_was_fetched(patches, tmp_path, monkeypatch):
    source, weights = timm.get_pretrained_cfg(XCEPTION), timm.create_model(XCEPTION).state_dict()
    name = source.url.rpartition("/")[2]
    torch.save(weights, tmp_path / name)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source.url, real = f"http://127.0.0.1:{server.server_port}/{name}", timm.get_pretrained_cfg
        monkeypatch.setattr(
            timm, "get_pretrained_cfg", lambda n: source if n == XCEPTION else real(n)
        )
        monkeypatch.setattr("timm.models._hub.HASH_REGEX", re.compile("$^"))  # a stand-in's differs
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "weights"), "--preset", "mnsc"])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        server.shutdown()
    result = train_offline(patches, tmp_path)
    assert result.returncode == 0, result.stderr
    bundle = open_bundle(tmp_path / "run")
    trained = safetensors.torch.load(bundle.read(bundle.manifest.networks.backbone.safetensors))
    (first,) = (value for key, value in trained.items() if value.shape == (32, 3, 3, 3))
    assert torch.allclose(first, weights["conv1.weight"], atol=1e-5)
