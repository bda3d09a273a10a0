"""`python ray_node.py NAME DIRECTORY [HEAD]` prints the cluster's address, and is a Ray node until its input closes."""

import sys

from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams

# Ray's defaults take 15 s or more to declare a node dead.
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}


class QuietNode(Node):
    def start_api_server(self, **options):
        """With the dashboard and usage statistics off, it still probes cloud metadata and reports that they are off."""


def allow_joining(parameters, head):
    """A RAY_START_HOOK. The variable that stops Ray from seeking a route to a public resolver also forbids joining."""
    ray_constants.ENABLE_RAY_CLUSTER = not head
    find_address = services.node_ip_address_from_perspective
    services.node_ip_address_from_perspective = lambda address=None: find_address(parameters.gcs_address)


def main(name, directory, head=None):
    parameters = RayParams(
        node_name=name,
        node_ip_address="127.0.0.1",  # With any other, Ray listens on all interfaces.
        gcs_address=head,
        temp_dir=directory,
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # Given, so that it asks no metadata server about them.
        object_store_memory=100 << 20,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config=None if head else QUICK_TO_NOTICE,
    )
    print(QuietNode(parameters, head=not head).gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
