"""Files that only a cloud or Kubernetes could run."""

import json
import shlex
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray._common.utils import import_attr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import ServeDeploySchema

from mitoray.cluster.nodes import read_node_types
from mitoray.cluster.placement import Node
from mitoray.training.config import PRESETS

ROOT = Path(__file__).parents[2]


def read(name):
    return yaml.safe_load((ROOT / name).read_text(encoding="utf-8"))


def test_the_cluster_fits_rays_schema_scales_from_zero_and_is_closed():
    config = read("cluster.yaml")
    schema = json.loads(files("ray.autoscaler").joinpath("ray-schema.json").read_bytes())
    jsonschema.validate(config, schema)
    validate_config(config)
    gpu = config["available_node_types"]["gpu"]
    assert (gpu["min_workers"], gpu["resources"]["GPU"]) == (0, 1)
    assert config["provider"]["use_internal_ips"]
    for node in config["available_node_types"].values():
        (interface,) = node["node_config"]["NetworkInterfaces"]
        assert interface["Groups"] and interface["AssociatePublicIpAddress"] is False
    head, worker = (config[f"{role}_start_ray_commands"][-1] for role in ("head", "worker"))
    assert "--dashboard-host=127.0.0.1" in head
    start = "ulimit -n 65536; RAY_AUTH_MODE=token ray start"
    assert head.startswith(start) and worker.startswith(start)


def test_with_rays_defaults_added_a_node_logs_in_sees_its_gpu_and_installs_nothing():
    config = prepare_config(read("cluster.yaml"))
    assert read_node_types(config) == {Node(8, 1): 4}
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert "'.[aws]'" in (ROOT / "Dockerfile").read_text()
    docker, (login,) = config["docker"], config["initialization_commands"]
    assert "docker login" in login and login.endswith(docker["image"].partition("/")[0])
    assert config["provider"]["region"] in login
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in docker["worker_run_options"]


def test_the_rayjob_asks_for_a_token_and_runs_an_entry_point_of_the_image():
    job = read("rayjob.yaml")["spec"]
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    script = Path(shlex.split(job["entrypoint"])[1])
    assert f"WORKDIR {script.parents[1]}\n" in (ROOT / "Dockerfile").read_text()
    assert (ROOT / script.relative_to(script.parents[1])).is_file()


def test_the_service_files_fit_serves_schema_and_an_open_address_has_a_token():
    service = read("rayservice.yaml")["spec"]
    local, open_ = read("serve.yaml"), yaml.safe_load(service["serveConfigV2"])
    for config in local, open_:
        (application,) = ServeDeploySchema.model_validate(config).applications
        assert import_attr(application.import_path)(application.args)
    assert local["http_options"]["host"] == "127.0.0.1"
    cluster = service["rayClusterConfig"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        assert group["template"]["spec"]["containers"][0]["env"][0]["name"] == "MITORAY_TOKEN"


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_has_an_entry_point(preset):
    assert f"train --preset {preset} --address auto" in (ROOT / f"jobs/{preset}.sh").read_text()


def test_the_installing_environment_takes_mitoray_from_the_clone():
    (package,) = RuntimeEnv(**read("jobs/install.yaml")).pip_config()["packages"]
    assert package.startswith("mitoray[s3] @ file://")
