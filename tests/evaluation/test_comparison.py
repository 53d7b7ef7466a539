import json

import pytest

import mitoray
from mitoray.api.demo import TISSUE
from mitoray.inference.bundle import write_bundle
from tests.helpers import cli, edit_bundle


def test_a_timid_model_differs_by_just_the_cells_that_it_drops(tmp_path):
    timid = edit_bundle("pretrained", {"threshold": 0.999})
    write_bundle(tmp_path / "timid", timid.manifest, timid.contents)
    result = mitoray.compare("pretrained", tmp_path / "timid", TISSUE)
    first, second, gain = result.first, result.second, result.differences["f1"]
    assert gain.value == pytest.approx(second.f1 - first.f1)
    assert gain.interval[0] < gain.value < gain.interval[1] < 0 and result.better == "first"
    assert result.differences["average_precision"].value == 0
    assert {cell.called_by for cell in result.cells} == {"first"}
    assert sum(cell.positive for cell in result.cells) == first.tp - second.tp
    assert sum(not cell.positive for cell in result.cells) == first.fp - second.fp


def test_a_model_does_not_differ_from_itself(patch_run, patches):
    assert "Neither model is better" in cli("compare", patch_run, patch_run, patches).stdout
    result = json.loads(cli("compare", patch_run, patch_run, patches, "--json").stdout)
    assert (result["better"], result["cells"]) == (None, [])
    assert any("are training data" in note for note in result["notes"])
