"""Joins a running cluster, and finds out early what would stop the work there."""

import logging
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader
from ray.exceptions import RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mitoray.cluster.placement import code_key, wrong_version
from mitoray.cluster.signals import signals_deferred
from mitoray.common.errors import MitorayError, UsageError

FOLDERS_CHECKED = 16
_ON_A_NODE = "Run mitoray on one of the cluster's nodes, or send it there with 'ray job submit'."


@contextmanager
def joined(address: str) -> Iterator[None]:
    """A Ray that the caller has already joined is used as it is."""
    if ray.is_initialized():
        if address not in ("auto", own := ray.get_runtime_context().gcs_address):
            raise UsageError(f"{address}: this program has joined Ray at {own}. Leave that first.")
        yield
        return
    # Otherwise Ray replaces a loopback address by the machine's outer one.
    cluster_mode = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER &= address == "auto" or _knock(address) != "127.0.0.1"
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        try:
            with signals_deferred():
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RayError, RuntimeError, ValueError) as error:
            raise MitorayError(f"{address}: cannot join Ray ({error}). {_ON_A_NODE}") from error
        yield
    finally:
        ray.shutdown()
        ray_constants.ENABLE_RAY_CLUSTER = cluster_mode


def _knock(address: str) -> str:
    """The IP address that answers. Ray itself would go on trying for minutes."""
    if "://" in address:
        raise UsageError(f"{address}: give the head's HOST:PORT, or 'auto'. {_ON_A_NODE}")
    try:
        parts = urlsplit(f"//{address}")
        with socket.create_connection((parts.hostname, parts.port or 0), timeout=5) as connection:
            return str(connection.getpeername()[0])
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{address}: no Ray answers there ({error}). Give the HOST:PORT that 'ray start --head'"
            " printed, or 'auto'."
        ) from None


def _size(path: Path) -> int | None:
    with suppress(Exception):  # on a node, a store's driver or credentials may be missing too
        return path.stat().st_size
    return None


def _survey(sizes: Mapping[Path, int | None]) -> tuple[str, list[Path]]:
    return code_key(), [path for path, size in sizes.items() if _size(path) != size]


def check_nodes(paths: Sequence[Path]) -> None:
    """Each node that can take a worker must run this mitoray, and see the same files."""
    examples = list({path.parent: path for path in paths}.values())
    sizes = {path: _size(path) for path in examples[:: 1 + len(examples) // FOLDERS_CHECKED]}
    survey, own_code = ray.remote(num_cpus=0)(_survey), code_key()
    asked = [
        (
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            survey.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(sizes),
        )
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    for name, answer in asked:
        try:
            code, unseen = ray.get(answer)
        except TaskUnschedulableError:  # the node has left
            continue
        except RayError as error:
            code, unseen = str(error).strip().splitlines()[-1], []
        if code != own_code:
            raise wrong_version(name, code)
        if unseen:
            raise UsageError(
                f"{unseen[0]}: is not visible to the cluster's node {name}. Put the data on a disk"
                " that every node mounts at that path, or in storage that they can read (s3://)."
            )
