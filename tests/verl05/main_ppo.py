"""Starts Ray on loopback, which verl 0.5's config cannot ask for, and then becomes `main_ppo`."""

import runpy
import sys

import ray

ranks = int(sys.argv.pop(1))
ray.init(
    "local",
    num_cpus=6 + 3 * ranks,  # Ray's CPUs and GPUs are only tokens that its actors ask for
    num_gpus=ranks,
    include_dashboard=False,
    object_store_memory=200 << 20,
    runtime_env={"worker_process_setup_hook": "verl05.unregister.unregister"},
    _node_ip_address="127.0.0.1",
)
runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
