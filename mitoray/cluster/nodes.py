"""Joins a running cluster, and finds out what its nodes can give and what they can see."""

import logging
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
import yaml
from ray.exceptions import RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mitoray.cluster.connection import defer_signals
from mitoray.cluster.placement import Capacity, Node, code_key, version_error
from mitoray.cluster.ray_internals import HEAD, configure_driver, list_detached_actors
from mitoray.errors import MitorayError, UsageError
from mitoray.progress import log
from mitoray.storage import require_temporary_space

UNKNOWN_LIMIT = 64
"""The nodes of a kind that are counted on, where the autoscaler's limit cannot be read."""


def find_node_types(cpus: int, gpus: float) -> Counter[Node]:
    """Returns how many workers of each kind the autoscaler may run, if there is one.

    Ray does not publish them, so they come from the file that the head's monitor was started with.
    Where the autoscaler runs elsewhere, as KubeRay's does, it is asked for a node with `cpus` and
    `gpus`, and is taken to have more of each kind that is then up.
    """
    on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(_read_monitor_config)
    with suppress(RayError):  # the head may lack mitoray
        if (configured := ray.get(on_head.remote())) is not None:
            return configured
    ensure_node(cpus, gpus)
    kinds = (Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"])
    return Counter({kind: UNKNOWN_LIMIT for kind in kinds if kind.cpus})


def _read_monitor_config() -> Counter[Node] | None:
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words = process.info["cmdline"] or []
        flags = dict(word.partition("=")[::2] for word in words)
        is_monitor = any("autoscaler" in w and Path(w).name == "monitor.py" for w in words)
        if is_monitor and flags.get("--gcs-address", "").endswith(f":{port}"):
            if "--autoscaling-config" not in flags:
                return Counter()
            path = Path(process.info["cwd"] or "", Path(flags["--autoscaling-config"]).expanduser())
            return read_node_types(yaml.safe_load(path.read_bytes()))
    return None


def read_node_types(config: dict[str, Any]) -> Counter[Node] | None:
    """Reads a cluster launcher's configuration. Returns None if it omits a node's resources."""
    types = Counter[Node]()
    for name, kind in config["available_node_types"].items():
        if name != config["head_node_type"]:
            if not kind.get("resources"):
                return None
            most = config.get("max_workers", UNKNOWN_LIMIT)
            types[Node.of(kind["resources"])] += min(kind.get("max_workers", most), most, 1024)
    return types


def read_capacity(node_types: Counter[Node]) -> Capacity:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    workers = Counter(Node.of(n["Resources"]) for n in nodes if HEAD not in n["Resources"])
    held, holders = _read_service_reservations()
    alive = [
        Node.of(
            {name: total - held[node["NodeID"]][name] for name, total in node["Resources"].items()}
        )
        for node in nodes
    ]
    return Capacity(alive, list((node_types - workers).elements()), holders)


def _read_service_reservations() -> tuple[defaultdict[str, Counter[str]], list[str]]:
    """Returns what detached actors, such as Serve's replicas, hold of each node, and their names.

    Unlike a job's workers they never end, so a request that counted on their share would wait for
    ever.
    """
    held = defaultdict[str, Counter[str]](Counter)
    holders = set()
    for actor in list_detached_actors():
        share = {name: n for name, n in actor.required_resources.items() if name in ("CPU", "GPU")}
        if any(share.values()):
            held[actor.node_id.hex()].update(share)
            holders.add(actor.class_name)
    return held, sorted(holders)


def ensure_node(cpus: int, gpus: float) -> None:
    """Waits until a node with room for such a worker is up. Asking makes the autoscaler act."""
    if read_capacity(Counter()).room(cpus, gpus):
        return
    log.info(f"Waiting for the cluster to start a node with {cpus} CPUs and {gpus:g} GPUs.")
    ray.get(ray.remote(num_cpus=cpus, num_gpus=gpus)(lambda: None).remote())


FOLDERS_CHECKED = 16
_ON_A_NODE = "Run mitoray on one of the cluster's nodes, or send it there with 'ray job submit'."


@contextmanager
def join_cluster(address: str) -> Iterator[None]:
    """Joins a cluster for the block. A Ray that the caller has joined is used as it is."""
    if ray.is_initialized():
        if address not in ("auto", own := ray.get_runtime_context().gcs_address):
            raise UsageError(f"{address}: this program has joined Ray at {own}. Leave that first.")
        yield
        return
    with configure_driver(loopback=address != "auto" and _probe(address) == "127.0.0.1"):
        try:
            try:
                with defer_signals():
                    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, RayError, RuntimeError, ValueError) as error:
                raise MitorayError(f"{address}: cannot join Ray ({error}). {_ON_A_NODE}") from error
            yield
        finally:
            ray.shutdown()


def _probe(address: str) -> str:
    """Returns the IP address that answers. Ray itself would go on trying for minutes."""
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


def _inspect_node(sizes: Mapping[Path, int | None], scratch_bytes: int) -> tuple[str, list[Path]]:
    require_temporary_space(scratch_bytes)
    return code_key(), [path for path, size in sizes.items() if _size(path) != size]


def check_nodes(paths: Sequence[Path], scratch_bytes: int) -> None:
    """Checks that each node for workers runs this mitoray, sees the files and has the space."""
    examples = list({path.parent: path for path in paths}.values())
    sizes = {path: _size(path) for path in examples[:: 1 + len(examples) // FOLDERS_CHECKED]}
    inspect = ray.remote(num_cpus=0)(_inspect_node)
    own_code = code_key()
    asked = [
        (
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            inspect.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(sizes, scratch_bytes),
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
            if isinstance(cause := getattr(error, "cause", None), MitorayError):
                raise MitorayError(f"On the cluster's node {name}, {cause}") from None
            code, unseen = str(error).strip().splitlines()[-1], []
        if code != own_code:
            raise version_error(name, code)
        if unseen:
            raise UsageError(
                f"{unseen[0]}: is not visible to the cluster's node {name}. Put the data on a disk"
                " that every node mounts at that path, or in storage that they can read (s3://)."
            )
