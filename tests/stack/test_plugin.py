"""What installing the package does to verl, each time in a fresh interpreter."""

import subprocess
import sys
import textwrap

import pytest

from verl_sglang_fast.portable.environment import portable_environment

pytestmark = pytest.mark.stack


def python(code, *flags, **options):
    result = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(code)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result


def test_import_verl_loads_only_a_few_light_modules_of_ours():
    result = python(
        """
        import importlib.metadata, sys, time
        load = importlib.metadata.EntryPoint.load
        def timed_load(point):
            before, started = set(sys.modules), time.process_time()
            loaded = load(point)
            if point.name == "sglang_fast":
                print(time.process_time() - started, *(set(sys.modules) - before))
            return loaded
        importlib.metadata.EntryPoint.load = timed_load
        import verl
        """
    )
    seconds, *modules = result.stdout.split()
    assert float(seconds) < 0.05
    assert modules and all(module.startswith("verl_sglang_fast") for module in modules)


def test_our_name_is_registered_and_other_names_are_untouched():
    python(
        """
        import sys
        from hydra._internal.hydra import Hydra
        from verl.trainer.ppo.v1 import get_trainer_cls
        from verl.workers.rollout.base import get_rollout_class
        from verl.workers.rollout.replica import get_rollout_replica_class

        replica, adapter = get_rollout_replica_class("sglang"), get_rollout_class("sglang")
        assert (replica.__name__, adapter.__name__) == ("SGLangReplica", "ServerAdapter")
        assert get_trainer_cls("sync").__name__ == "PPOTrainerSync" and "verl_sglang_fast.sender" not in sys.modules
        assert not hasattr(Hydra.compose_config, "__wrapped__")

        assert replica in get_rollout_replica_class("sglang_fast").__mro__[1:]
        assert get_rollout_class("sglang_fast").__base__ is adapter
        """,
        env=portable_environment("cpu"),
    )


def test_a_server_and_the_budgets_process_import_none_of_verls_trainers():
    """SGLang's start waits for both."""
    python(
        """
        import sys
        import verl_sglang_fast.glue.verl09.recovery.server
        import verl_sglang_fast.glue.verl09.rollout.tuning

        assert "verl.workers.engine" not in sys.modules
        """,
        env=portable_environment("cpu"),
    )


def test_the_driver_imports_the_replica_while_its_workers_start():
    python(
        """
        import sys
        from unittest import mock
        from verl.single_controller.ray import RayWorkerGroup
        from verl.trainer.ppo.v1 import get_trainer_cls
        from verl_sglang_fast.glue.verl09.trainer.driver import register_drivers

        def set_up():
            imported.append("verl_sglang_fast.glue.verl09.rollout.replica" in sys.modules)
            assert RayWorkerGroup.spawn(mock.Mock(fused_worker_used=False), prefix_set=[]) == {}
            imported.append("verl_sglang_fast.glue.verl09.rollout.replica" in sys.modules)

        imported = []
        verls_spawn = RayWorkerGroup.spawn
        register_drivers()
        trainer = object.__new__(get_trainer_cls("sync"))
        vars(trainer).update(_setup=set_up, on_init_end=mock.Mock())
        trainer.init()
        assert imported == [False, True] and RayWorkerGroup.spawn is verls_spawn
        """,
        env=portable_environment("cpu"),
    )


def test_under_our_name_a_batch_is_balanced_as_verl_does_it_but_on_plain_numbers():
    python(
        """
        import random
        from unittest import mock
        from transfer_queue import KVBatchMeta
        from verl.trainer.ppo.v1 import get_trainer_cls
        from verl.utils import seqlen_balancing
        from verl_sglang_fast.glue.verl09.trainer.driver import register_drivers

        classes = {"sglang": get_trainer_cls("sync")}
        register_drivers()
        classes["sglang_fast"] = get_trainer_cls("sync")

        def balanced(name, seed):
            trainer = object.__new__(classes[name])
            vars(trainer).update(config=mock.Mock(), actor_rollout_wg=mock.Mock(), tokenizer=mock.Mock())
            trainer._get_required_batch_multiple = lambda *args: 4
            trainer.actor_rollout_wg._dispatch_info = {"actor": [0, 1, 2, 3]}
            lengths = random.Random(seed).choices(range(1, 4 ** seed + 2), k=64)
            batch = KVBatchMeta(keys=list(map(str, range(64))), tags=[{"seq_len": n} for n in lengths])
            with mock.patch.object(seqlen_balancing, "karmarkar_karp", wraps=seqlen_balancing.karmarkar_karp) as spy:
                keys = trainer._balance_batch(batch, {}).keys
            return keys, type(spy.call_args.kwargs["seqlen_list"]).__name__

        for seed in range(10):
            (ours, our_type), (verls, verls_type) = balanced("sglang_fast", seed), balanced("sglang", seed)
            assert ours == verls and (our_type, verls_type) == ("list", "Tensor")
        """,
        env=portable_environment("cpu"),
    )


def test_our_own_import_error_is_shown_and_verl_still_imports():
    result = python(
        """
        import sys
        sys.modules["verl_sglang_fast.import_hooks"] = None
        import verl
        """
    )
    assert "verl-sglang-fast failed to load" in result.stderr and "ModuleNotFoundError" in result.stderr


def test_a_misspelt_option_stops_main_ppo_before_ray_starts(tmp_path):
    result = python(
        """
        import runpy, sys, ray
        ray.init = None
        rollout = "actor_rollout_ref.rollout"
        sys.argv[1:] = [f"{rollout}.name=sglang_fast", f"+{rollout}.custom.sglang_fast.bucket=1"]
        try:
            runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            assert ending.code == 1
        """,
        env=portable_environment("cpu"),
        cwd=tmp_path,
    )
    assert "sglang_fast.bucket is not an option. Did you mean bucket_mb?" in result.stderr
