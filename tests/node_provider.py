"""The provider from which the autoscaler of a test's cluster gets its nodes."""

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LoopbackNodes(FakeMultiNodeProvider):
    """Ray's own one-machine provider, but each node unpacks a job into a folder of its own.

    Real nodes have their own disks. On a shared one, each new node deletes the folder in which
    the job is running, and unpacks it again.
    """

    def _create_node_with_resources_and_labels(self, *arguments):
        with self.lock:
            ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = (
                f"node{self._next_node_id}/runtime_resources"
            )
            super()._create_node_with_resources_and_labels(*arguments)
