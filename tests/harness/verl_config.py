"""verl's and our own handling of a job's overrides, in a process that has the stack."""

import asyncio
import contextlib
import dataclasses
import inspect
import os
import runpy
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import verl
from hydra.core.hydra_config import HydraConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from omegaconf import OmegaConf, open_dict
from sglang.srt.server_args import ServerArgs
from verl.experimental.teacher_loop import teacher_manager
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.tokenizer import continuous_token_wiring, hf_tokenizer
from verl.workers.rollout import llm_server
from verl.workers.rollout.llm_server import LLMServerClient

from harness.jobs import verl_job
from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.cli.plan.question import Hardware
from verl_sglang_fast.cli.plan.run import question_for
from verl_sglang_fast.cli.plan.work import build_and_plan
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.sglang.arguments import fields_of
from verl_sglang_fast.glue.verl.autotune.tuner import Tuner
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.server_arguments import unquantized_arguments
from verl_sglang_fast.glue.verl09.fixes.tokenizer import use_the_models_own_tokenizer
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine
from verl_sglang_fast.glue.verl09.rollout.standalone import attach_trainer
from verl_sglang_fast.log import logger
from verl_sglang_fast.model_folder import read_config
from verl_sglang_fast.options import Options
from verl_sglang_fast.portable.environment import sglang_arguments


class _RayWouldStart(Exception):
    pass


class VerlConfig:
    def ignored_keys(self, overrides):
        """Hydra refuses an unknown key unless it has a "+", and a dataclass refuses one unless it is in a free dict."""
        job, _ = compose_job(CommandLine(None, overrides))
        validate_config(job, need_reference_policy(job), need_critic(job))
        with open_dict(ref := job.actor_rollout_ref.ref):  # verl's worker renames these for the actor's dataclass
            for key in [key for key in ref if key.startswith("log_prob_")]:
                ref[key.replace("log_prob_use", "use").replace("log_prob", "ppo")] = ref.pop(key)
        for key in ("algorithm", *(f"actor_rollout_ref.{part}" for part in ("actor", "ref", "rollout", "model"))):
            assert dataclasses.is_dataclass(omega_conf_to_dataclass(OmegaConf.select(job, key)))
        free = {
            "override_transformer_config": {field.name for field in dataclasses.fields(TransformerConfig)},
            "override_optimizer_config": {field.name for field in dataclasses.fields(OptimizerConfig)},
            "apply_chat_template_kwargs": {"enable_thinking"},
            "sglang": fields_of(ServerArgs),
            "sglang_fast": {field.name for field in dataclasses.fields(Options)},
        }
        added = [override[1:].partition("=")[0] for override in overrides if override.startswith("+")]
        return [key for key in added if key.split(".")[-1] not in free.get(key.split(".")[-2], ())]

    def engines(self, overrides, key):
        """After the driver's checks, with each name check that needs no cluster passed."""
        job, _ = compose_job(CommandLine(None, overrides))
        job.merge_with_dotlist([given for given in overrides if given.startswith(f"{ROLLOUT}.name=")])
        validate_config(job, need_reference_policy(job), need_critic(job))
        rollout = omega_conf_to_dataclass(job.actor_rollout_ref.rollout)
        omega_conf_to_dataclass(job.distillation)
        replica = llm_server.get_rollout_replica_class(rollout.name, rollout.disaggregation.enabled)
        return replica.__name__, *(
            OmegaConf.select(job, f"{key}.{name}") for name in ("name", "gpu_memory_utilization")
        )

    def waits_for_syncs(self, overrides):
        """What a trainer's worker makes of the config that the driver has checked."""
        job, _ = compose_job(CommandLine(None, overrides))
        job.actor_rollout_ref.rollout.name = "sglang_fast"
        validate_config(job, need_reference_policy(job), need_critic(job))
        worker = mock.Mock(config=job.actor_rollout_ref)
        attach_trainer(worker)
        return worker.actor.engine.store.waits_for_syncs

    def teacher_request(self, overrides):
        job, _ = compose_job(CommandLine(None, overrides))
        validate_config(job, need_reference_policy(job), need_critic(job))
        settings = omega_conf_to_dataclass(job.distillation)
        (teacher,) = settings.teacher_models.values()
        return teacher_manager._get_teacher_sampling_params(teacher, settings.distillation_loss)

    def up_to_ray(self, module, overrides):
        """Run an entry point until it would start Ray. Gives the rollout's name and our warnings, or the refusal."""

        def stop(**_):
            callers = (caller.frame.f_locals for caller in inspect.stack(0)[1:])
            config = next(variables["config"] for variables in callers if "config" in variables)
            raise _RayWouldStart(config.actor_rollout_ref.rollout.name)

        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch("sys.argv", ["", *overrides, f"{ROLLOUT}.name=sglang_fast", f"hydra.run.dir={scratch}"]),
            mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
            mock.patch("ray.init", stop),
            contextlib.chdir(Path(verl.__file__).parents[1]),  # one of them finds its config only from there
            mock.patch.object(logger, "warning") as warning,
        ):
            try:
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            except _RayWouldStart as reached:
                return str(reached), [call.args[0] % call.args[1:] for call in warning.call_args_list]
            except ConfigError as error:
                return str(error)
            finally:
                HydraConfig.instance().cfg = None

    def prompt_tokens(self, folder, patched):
        if patched:
            use_the_models_own_tokenizer()
        tokenizer = hf_tokenizer(str(folder), trust_remote_code=True)
        builder = continuous_token_wiring.create_continuous_token_builder(tokenizer, hf_model_type="deepseek_v3")
        return type(tokenizer).__name__, type(builder).__name__, tokenizer.encode("<|im_user|>a")

    def video_sent(self, name):
        sent = {}

        async def generate(**kwargs):
            sent.update(kwargs)
            return SimpleNamespace(extra_fields={})

        async def acquire(*args, **kwargs):
            return "server", SimpleNamespace(generate=SimpleNamespace(remote=generate))

        client = LLMServerClient(OmegaConf.create({"actor_rollout_ref": {"rollout": {"name": name}}}))
        vars(client).update(_acquire_server=acquire, _release_server=lambda *args, **kwargs: None, _vllm_request_id=str)
        video = {"video_data": ["frames"], "mm_processor_output": ["processed"]}
        asyncio.run(client.generate("request", prompt_ids=[1], sampling_params={}, **video))
        return sent["video_data"]

    def metrics(self):
        """For one replica that has synced once."""
        from verl.workers.rollout.replica import RolloutMode

        from verl_sglang_fast.glue.verl09.rollout.adapter import Switch
        from verl_sglang_fast.glue.verl09.rollout.metrics import step_metrics
        from verl_sglang_fast.glue.verl09.rollout.replica import FastReplica
        from verl_sglang_fast.offload.offloader import OffloadTimes
        from verl_sglang_fast.sender.sync import SyncReport
        from verl_sglang_fast.transport.exchange_group import Speed

        replica = object.__new__(FastReplica)
        replica.sleep_s, replica._server_handle = 0.1, None
        replica.workers = [SimpleNamespace(execute_with_func_generator=mock.Mock())]
        replica.rollout_mode = RolloutMode.HYBRID
        report = SyncReport("direct", 8, True, speeds={"local": Speed(300, 7, 32), "remote": Speed(40, 8, 8)})
        with mock.patch("ray.get", lambda _: [Switch(0.2, 0.3, report, OffloadTimes(2, 1, 2**30))]):
            return step_metrics([replica], update_s=1.5)

    def quantization_on_blackwell(self, folder):
        from sglang.srt import server_args

        from verl_sglang_fast.glue.sglang.meta_model import meta_engine

        job = parse_job(verl_job())
        arguments = {**sglang_arguments("cpu"), **unquantized_arguments(job, read_config(folder))}
        with mock.patch.object(server_args, "is_sm100_supported", lambda: True):
            return meta_engine(folder, 0, **arguments).server_args.quantization

    def timed_remedy(self, gb, overrides):
        """What `plan` advises, and the CPU seconds of the search for it."""
        search, seconds = Tuner.remedy, []

        def timed(tuner):
            start = time.process_time()
            found = search(tuner)
            seconds.append(time.process_time() - start)
            return found

        with mock.patch.object(Tuner, "remedy", timed):
            return self.plan(gb, overrides)["fits_with"], *seconds

    def plan(self, gb, overrides, host_gb=None):
        """The figures, or the message for bad input."""
        try:
            question = question_for(CommandLine(None, overrides), None, Hardware(gb, host_gb))
        except ConfigError as error:
            return str(error)
        with tempfile.TemporaryDirectory() as scratch:
            answer = build_and_plan(question, Path(scratch))
        return str(answer) if isinstance(answer, ConfigError) else {**answer.figures, "text": answer.text}

    def roles(self, overrides):
        job = verl_job(*overrides)
        return ("actor", *["ref"] * need_reference_policy(job), *["critic"] * need_critic(job))
