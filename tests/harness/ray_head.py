"""Run as a script: start a Ray cluster on loopback, and run a command against it.

ray_head.py submit RANKS COMMAND...     as a Ray job
ray_head.py beside RANKS COMMAND...     with RAY_ADDRESS set
ray_head.py dashboard RANKS COMMAND...  with DASHBOARD set to the HOST:PORT for `ray job submit`
ray_head.py two-nodes COMMAND...        with the head's address as its last argument
ray_head.py a-gpu-each COMMAND...       with RAY_ADDRESS set, on two nodes of one GPU
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import ray
from ray._private.utils import write_ray_address
from ray.cluster_utils import Cluster

from verl_sglang_fast.cli.demo.job import ray_arguments


def beside(ranks, *command):
    address = ray.init(**ray_arguments(int(ranks))).address_info["gcs_address"]
    return subprocess.run(command, env={**os.environ, "RAY_ADDRESS": address}).returncode


def dashboard(ranks, *command):
    return subprocess.run(command, env={**os.environ, "DASHBOARD": _start_with_dashboard(ranks)}).returncode


def submit(ranks, *command):
    address = f"--address=http://{_start_with_dashboard(ranks)}"
    cli = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", address]
    return subprocess.run([*cli, "--", *command]).returncode


def _start_with_dashboard(ranks):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    head = ray.init(**{**ray_arguments(int(ranks)), "include_dashboard": True, "dashboard_port": port}).address_info
    # As `ray start` does. Without it, Ray gives a submitted job the address of any cluster on this machine.
    write_ray_address(head["gcs_address"], str(Path(head["session_dir"]).parent))
    return f"127.0.0.1:{port}"


def two_nodes(*command):
    """The second node's workers are told to load no plugin."""
    cluster = Cluster()
    sizes = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster.add_node(include_dashboard=False, **sizes)
    os.environ["VERL_USE_EXTERNAL_PLUGINS"] = "none"
    cluster.add_node(**sizes)
    del os.environ["VERL_USE_EXTERNAL_PLUGINS"]
    return subprocess.run([*command, cluster.address]).returncode


def a_gpu_each(*command):
    cluster, visible = Cluster(), os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    sizes = {"num_cpus": 8, "num_gpus": 1, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    for gpu in visible.split(",")[:2]:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        cluster.add_node(include_dashboard=False, **sizes)
    return subprocess.run(command, env={**os.environ, "RAY_ADDRESS": cluster.address}).returncode


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    modes = {
        "submit": submit,
        "beside": beside,
        "dashboard": dashboard,
        "two-nodes": two_nodes,
        "a-gpu-each": a_gpu_each,
    }
    sys.exit(modes[sys.argv[1]](*sys.argv[2:]))
