"""Run as a script: start a Ray cluster on loopback, and run a command against it.

ray_head.py submit RANKS COMMAND...     as a Ray job
ray_head.py two-nodes COMMAND...        with the head's address as its last argument
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from verl_sglang_fast.demo.job import ray_arguments


def submit(ranks, *command):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    ray.init(**{**ray_arguments(int(ranks)), "include_dashboard": True, "dashboard_port": port})
    cli = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", f"--address=http://127.0.0.1:{port}"]
    return subprocess.run([*cli, "--", *command]).returncode


def two_nodes(*command):
    """The second node's workers are told to load no plugin."""
    cluster = Cluster()
    sizes = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster.add_node(include_dashboard=False, **sizes)
    os.environ["VERL_USE_EXTERNAL_PLUGINS"] = "none"
    cluster.add_node(**sizes)
    del os.environ["VERL_USE_EXTERNAL_PLUGINS"]
    return subprocess.run([*command, cluster.address]).returncode


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    sys.exit({"submit": submit, "two-nodes": two_nodes}[sys.argv[1]](*sys.argv[2:]))
