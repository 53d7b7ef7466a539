"""The queue of the commands on a cluster. It lives in Ray's list of named actors.

A command's ticket is an idle actor, which Ray removes however the command ends.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from mitoray.cluster.ray_internals import HEAD
from mitoray.progress import log

NAMESPACE = "mitoray-queue"
POLL_S = 1.0


@contextmanager
def take_turn(share: float) -> Iterator[None]:
    """Waits until the earlier commands leave this share of the cluster, and holds it."""
    name = f"{time.time_ns()} {share}"
    holder = ray.remote(type("Ticket", (), {}))  # sent whole, since the head may lack mitoray
    place = {"num_cpus": 0, "resources": {HEAD: 0.0001}}
    ticket = holder.options(name=name, namespace=NAMESPACE, **place).remote()
    try:
        told = 0
        while (shares := _list_earlier_shares(name)) and sum(shares) + share > 1 + 1e-6:
            if len(shares) != told:
                told = len(shares)
                log.info(f"Queued behind {told} earlier command{'s' * (told > 1)} on the cluster.")
            time.sleep(POLL_S)
        yield
    finally:
        ray.kill(ticket)


def _list_earlier_shares(own: str) -> list[float]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
    return [float(name.split()[1]) for name in names if name < own]
