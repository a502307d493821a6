"""An SGLang server for the benchmark. Run as a module, it is that server."""

from __future__ import annotations

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom
from typing import Any

import msgspec
import psutil

HOST = "127.0.0.1"
KV_TOKENS = 32768
_PORTS = range(20000, 30000)
"""SGLang binds its port late. Meanwhile Linux may give any higher one to another socket, and Ray takes lower ones."""
PROBE = "verl_sglang_fast.cli.bench.probe.load"


class Server:
    def __init__(self, model: Path, device: str, host_backup: bool, **changes: Any) -> None:
        from verl_sglang_fast.glue.sglang.arguments import with_our_server_args
        from verl_sglang_fast.glue.sglang.client import SGLangClient
        from verl_sglang_fast.portable.environment import sglang_arguments

        self.port = _free_port()
        self.client = SGLangClient(HOST, self.port)
        arguments: dict[str, Any] = {
            **sglang_arguments(device),
            "model_path": str(model),
            "host": HOST,
            "port": self.port,
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "skip_server_warmup": True,
            "disable_cuda_graph": True,
            "log_level": "error",
            "mem_fraction_static": 0.97,  # only a ceiling: the token count sizes the KV cache
            "max_total_tokens": KV_TOKENS,
            "max_running_requests": 64,
            "enable_memory_saver": True,
            "enable_weights_cpu_backup": host_backup,
            "custom_weight_loader": [PROBE],
            **changes,
        }
        self._answer_file = model.parent / f"answer-{self.port}"
        self._process = subprocess.Popen([sys.executable, "-m", __name__, json.dumps(with_our_server_args(arguments))])
        self.resident_at_launch = 0

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + 900
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError), socket.create_connection((HOST, self.port)):
                self.probe("poison")  # of nothing: the first request loads our modules
                self.resident_at_launch = resident_bytes(self.processes())
                return
            time.sleep(0.2)
        raise RuntimeError("SGLang did not start")

    def probe(self, action: Any, **details: Any) -> Any:
        return probe(self.client, self._answer_file, action, **details)

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def stop(self) -> None:
        if self._process.poll() is not None:
            return
        processes = self.processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        while any(map(_alive, processes)):  # its GPU memory is free only then
            time.sleep(0.05)


def probe(client: Any, answer_file: Path, action: Any, **details: Any) -> Any:
    from verl_sglang_fast.cli.bench.probe import Answer, Order

    order = msgspec.json.encode(Order(action, str(answer_file), **details)).decode()
    client.call_loader(PROBE, [order], flush_cache=False).finish()
    return msgspec.msgpack.decode(answer_file.read_bytes(), type=Answer)


def resident_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def _free_port() -> int:
    for port in SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise RuntimeError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free")


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server

    from verl_sglang_fast.glue.sglang.arguments import make_server_args
    from verl_sglang_fast.glue.sglang.plugin import enable

    server_args = make_server_args(**json.loads(sys.argv[1]))
    if not server_args.enable_weights_cpu_backup:  # with that, it stands for stock verl's server
        enable()
    launch_server(server_args)
