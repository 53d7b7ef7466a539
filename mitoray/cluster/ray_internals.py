"""Everything that mitoray takes from Ray's private modules. Check this file on each upgrade."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import node, parameter, ray_constants, state, worker
from ray._raylet import AuthenticationTokenLoader
from ray.core.generated.gcs_pb2 import ActorTableData

from mitoray.progress import log

HEAD = "node:__internal_head__"
"""The resource that only a cluster's head has."""


@contextmanager
def configure_driver(loopback: bool) -> Iterator[None]:
    """Prepares this process for a `ray.init` of mitoray's own, and undoes that after the block.

    Ray reads its token and its cluster mode only once. In cluster mode it replaces a loopback
    address by the machine's outer one. It also prints its notices on stdout, among our results.
    """
    before = ray_constants.ENABLE_RAY_CLUSTER, worker.print_to_stdstream
    ray_constants.ENABLE_RAY_CLUSTER &= not loopback
    worker.print_to_stdstream = lambda data, *_, **__: log.debug("Ray: %s", data["lines"])
    forget_token()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, worker.print_to_stdstream = before
        forget_token()


def start_daemons(folder: str, cpus: int, gpus: int) -> str:
    """Starts a Ray of one node, and returns its address.

    Unlike `ray.init`, it leaves out the dashboard and the monitors of the logs and the autoscaler,
    which nothing uses here and which take half of the time.
    """

    class Head(node.Node):
        def start_api_server(self, **_: Any) -> None:
            """Starts no dashboard."""

    logging.getLogger("ray").setLevel(logging.ERROR)
    without = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    settings = parameter.RayParams(num_cpus=cpus, num_gpus=gpus, temp_dir=folder, **without)
    return str(Head(settings, head=True, shutdown_at_exit=False).gcs_address)


@contextmanager
def hasten_tune() -> Iterator[None]:
    """Spares a Tuner two delays of its start.

    It would import MLflow for usage statistics that are off. It would also give its workers a
    setting for Lightning, and so could not take the processes that Ray has ready.
    """
    from ray.air._internal import usage
    from ray.tune.execution import class_cache

    before = usage.tag_callbacks, class_cache.DEFAULT_ENV_VARS
    usage.tag_callbacks, class_cache.DEFAULT_ENV_VARS = lambda _: None, {}
    try:
        yield
    finally:
        usage.tag_callbacks, class_cache.DEFAULT_ENV_VARS = before


def forget_token() -> None:
    AuthenticationTokenLoader.instance().reset_cache()


def list_detached_actors() -> list[Any]:
    """Returns the living actors that outlast their jobs. The public way needs a dashboard."""
    rows = state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    return [actor for actor in map(ActorTableData.FromString, rows) if actor.is_detached]


def list_ended_jobs() -> set[str]:
    return {job["JobID"] for job in state.jobs() if job["IsDead"]}


def find_serve_client() -> Any:
    """Returns the client of the cluster's Ray Serve, or None if none is running."""
    from ray.serve import context

    return context._get_global_client(raise_if_no_controller_running=False)


def forget_serve_client() -> None:
    """Drops this Ray's Serve, which the next Ray of this process would take for its own."""
    from ray.serve import context

    if client := find_serve_client():
        client.shutdown_cached_handles()
        context._disconnect()


def keep_replica_on_loopback() -> None:
    """Binds a replica's own gRPC port to loopback, if its node is there. Serve has no setting."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        from ray.serve._private import replica

        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


def fit_with_ray_train(function: Any, **options: Any) -> None:
    """Runs a `DataParallelTrainer`, and stops its workers however the call ends.

    The stock one takes over Ctrl-C for good, and answers it with exit status 0.
    """
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    controllers: list[Any] = []
    trainer = DataParallelTrainer(function, **options)
    trainer._register_sigint_handler = controllers.append
    try:
        trainer.fit()
    finally:
        for controller in controllers:
            ray.kill(controller)
