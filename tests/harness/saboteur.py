"""For VERL_USE_EXTERNAL_MODULES. It signals a process of the job's own engines, at the moment that a test has armed."""

import asyncio
import functools
import json
import os
import signal
import time
import zlib
from collections import Counter
from pathlib import Path

import psutil
import ray

from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.processes import ProcessId

FOLDER = "SABOTEUR"
SLOW_S = 20
"""A server stands still for so long if it finds the file `slow`."""
_passed = Counter()
_servers = []


def compute_score(solution_str, **_):
    """No model can learn it, so the weights move in every step."""
    return zlib.crc32(solution_str.encode()) % 100 / 100


def note(kind, **facts):
    with Path(os.environ[FOLDER], kind).open("a") as file:
        file.write(json.dumps({"time": time.time(), **facts}) + "\n")


def _pass(moment, server, hang=None):
    armed = Path(os.environ[FOLDER], "armed")
    try:
        fault = json.loads(armed.read_text())
        if fault["moment"] != moment or not server.is_running():
            return
        _passed[fault["number"]] += 1
        if _passed[fault["number"]] <= fault["skip"]:
            return
        armed.rename(armed.with_name("taken"))
    except FileNotFoundError:  # it is not armed, or another process was first
        return
    processes = [server, *server.descendants()]
    victims = [each for each in processes if each.name.startswith(f"sglang::{fault['victim'][:5]}")] or [server]
    note("strikes", **fault, processes=[(each.pid, each.started) for each in processes])
    if fault["signal"] == "a hang":
        hang()
        return
    os.kill(victims[fault["skip"] % len(victims)].pid, getattr(signal, fault["signal"]))


def _before(owner, name, action):
    method = getattr(owner, name)

    @functools.wraps(method)
    def sooner(self, *args, **kwargs):
        action(self, *args, **kwargs)
        return method(self, *args, **kwargs)

    setattr(owner, name, sooner)


def _in_a_worker(moment):
    return lambda *args, **kwargs: _servers and _pass(moment, _servers[-1])


@after_import("verl_sglang_fast.glue.sglang.client")
def _at_requests(module):
    _before(module.SGLangClient, "resume", _in_a_worker("waking"))
    _before(module.SGLangClient, "enter_receivers", _in_a_worker("entering"))


@after_import("verl_sglang_fast.glue.verl09.rollout.adapter")
def _know_the_engine(module):
    _before(module.FastServerAdapter, "_client_of", lambda _, replica: _servers.append(replica.process))


@after_import("verl_sglang_fast.transport.link")
def _in_a_sync(module):
    _before(module.Link, "post", _in_a_worker("syncing"))


@after_import("verl_sglang_fast.glue.verl09.rollout.checkpoint_engine")
def _around_a_delta(module):
    _before(module.FastCheckpointEngine, "stage", _in_a_worker("staging"))
    _before(module.FastCheckpointEngine, "confirm", _in_a_worker("confirming"))


@after_import("verl_sglang_fast.glue.verl09.trainer.engine")
def _in_training(module):
    def train(*args, **kwargs):
        _in_a_worker("asleep")()
        _pass("training", ProcessId.of(os.getpid()))

    _before(module.FastEngine, "forward_backward_batch", train)


@after_import("verl_sglang_fast.glue.verl09.rollout.server")
def _in_the_server(module):
    generate, launch_with = module.FastHttpServer.generate, module.FastHttpServer.launch_with

    async def watched_generate(self, *args, **kwargs):
        if "DEADLY_REQUESTS" in os.environ:
            schedulers = [
                each for each in self._processes.server.descendants() if each.name.startswith("sglang::sched")
            ]
            os.kill(schedulers[0].pid, signal.SIGSEGV)
        slow = Path(os.environ[FOLDER], "slow")
        if slow.exists():
            slow.unlink()
            time.sleep(SLOW_S)
        late = Path(os.environ[FOLDER], "late")
        if late.exists():
            late.unlink()
            _pass("late", self._processes.server)

        def hang():
            self.tokenizer_manager.send_to_scheduler.send_pyobj = lambda request: None

        asyncio.get_running_loop().call_later(0.05, _pass, "generating", self._processes.server, hang)
        return await generate(self, *args, **kwargs)

    async def watched_launch(self, *args):
        await launch_with(self, *args)
        seconds = time.time() - psutil.Process().create_time()
        note("launches", seconds=seconds, sizes=args[-1], actors=ray.util.list_named_actors())
        _pass("starting", self._processes.server)

    module.FastHttpServer.generate, module.FastHttpServer.launch_with = watched_generate, watched_launch


@after_import("verl_sglang_fast.glue.verl09.trainer.driver")
def _end_when_told(module):
    def look(trainer):
        if Path(os.environ[FOLDER], "enough").exists():
            trainer.total_training_steps = min(trainer.total_training_steps, trainer.global_steps + 1)

    _before(module.FastPPOTrainer, "_consume_sync_metrics", look)
