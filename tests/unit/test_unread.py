"""Keys that were added with "+" and that verl never reads."""

import re
import subprocess
import sys

import pytest
from harness import published
from harness.jobs import ACTOR, GRPO, MEGATRON, ROLLOUT

from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.cli.plan.run import question_for
from verl_sglang_fast.integrations.verl.v09.stale import CommandLine, stale_settings
from verl_sglang_fast.packages import find_package

MODEL, TRANSFORMER = "actor_rollout_ref.model", f"{MEGATRON}.override_transformer_config"
LAST = "num_layers_in_last_pipeline_stage"
MISPLACED = f"+actor_rollout_ref.megatron.extra.{LAST}=13"


def warnings(*overrides, config_name=None, config_path=None):
    line = CommandLine(config_name, [*GRPO, *overrides])
    return [stale.message for stale in stale_settings(compose_job(line, config_path), line)]


def test_each_is_named_once_with_its_likely_spelling():
    likely = {
        "trainer.total_epoch": "trainer.total_epochs",
        "rollout.n": f"{ROLLOUT}.n",
        "algorithm.use_kl_loss": f"{ACTOR}.use_kl_loss",
        "actor_rollout_ref.megatron.param_offload": f"{MEGATRON}.param_offload",
        f"{MEGATRON}.{LAST}": f"{TRANSFORMER}.{LAST}",
        f"{MEGATRON}.overide_transformer_config.fp8": f"{TRANSFORMER}.fp8",
        f"{MODEL}.lora.rnak": f"{MODEL}.lora.rank",
        f"{ROLLOUT}.enable_sleep_mod": f"{ROLLOUT}.enable_sleep_mode",  # a field that the YAML lacks
        f"{ROLLOUT}.sglang_fast.path": f"{ROLLOUT}.custom.sglang_fast.path",
        "ray_kwargs.runtime_env.env_vars.A": "ray_kwargs.ray_init.runtime_env.env_vars.A",
    }
    assert warnings(*(f"{plus}{key}=1" for key in likely for plus in ("+", "++"))) == [
        f"verl never reads {key}. Did you mean {spelling}?" for key, spelling in likely.items()
    ]


def test_a_key_inside_an_added_dict_and_one_with_no_likely_spelling():
    assert warnings("++trainer={total_epochs:1,colour:red}") == [
        "verl never reads trainer.colour. Remove it, unless code of your own reads it."
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["++trainer.total_epochs=1", "++actor_rollout_ref.ref.log_prob_use_dynamic_bsz=True"], id="known"),
        pytest.param(
            [
                f"+{TRANSFORMER}.moe_router_dtype=fp32",
                f"+{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload=True",
                f"+{MODEL}.override_config.model_config.max_position_embeddings=4096",
                f"+{ROLLOUT}.engine_kwargs.sglang.page_size=1",
                f"+{ROLLOUT}.custom.another_plugin.anything=1",
                "+data.apply_chat_template_kwargs.enable_thinking=False",
                "+ray_kwargs.ray_init.runtime_env.env_vars={A:a}",
                "+transfer_queue.backend.Another.port=1",
                "+distillation.teacher_models.maths.inference.name=sglang",
            ],
            id="free dicts",
        ),
        pytest.param([f"+{ROLLOUT}.enable_sleep_mode=False", "+algorithm.gdpo_reward_keys=[a]"], id="fields"),
        pytest.param(
            [
                "+reward.reward_kwargs.overlong_buffer_cfg.len=1",
                "+reward_model.reward_kwargs.max_resp_len=1",
                f"+{MODEL}.lora.fully_sharded_loras=True",
                "+data.output_path=out",
            ],
            id="read with get",
        ),
        pytest.param(
            [
                *("+sizes.prompt=8", "data.max_prompt_length=${sizes.prompt}"),
                *("+trainer.rounds=2", "trainer.total_epochs=${.rounds}"),
                *("+label=a", "trainer.experiment_name=run_${oc.select:label,b}"),
                *("+outputs=a", "hydra.run.dir=${outputs}"),
            ],
            id="interpolated",
        ),
        pytest.param(["+hydra.job.env_set.A=a", "+profiler@trainer.v1.sync=profiler"], id="Hydra's own"),
    ],
)
def test_no_false_alarm(overrides):
    assert warnings(*overrides) == []


def test_an_interpolation_excuses_only_its_own_key():
    (warning,) = warnings("+sizes.prompt=8", "+sizes.spare=8", "data.max_prompt_length=${sizes.prompt}")
    assert "sizes.spare" in warning


def test_no_false_alarm_for_any_key_that_verls_dataset_gets():
    """It calls the section `config`, as much other code calls its own."""
    source = (find_package("verl").path / "utils/dataset/rl_dataset.py").read_text()
    keys = set(re.findall(r'config\.get\(\s*"(\w+)"', source))
    assert len(keys) > 15 and "cache_dir" in keys
    assert warnings(*(f"++data.{key}=1" for key in keys)) == []


def test_a_section_of_the_users_own_yaml_is_theirs(tmp_path):
    verls = find_package("verl").path / "trainer/config"
    own = f"hydra: {{searchpath: ['file://{verls}']}}\ndefaults: [ppo_trainer, _self_]\ncurriculum: {{stages: 2}}\n"
    (tmp_path / "own.yaml").write_text(own)
    (warning,) = warnings("+curriculum.ramp=1", "+curiculum.stages=1", config_name="own", config_path=str(tmp_path))
    assert warning == "verl never reads curiculum.stages. Did you mean curriculum.stages?"


@pytest.mark.parametrize("command", ["plan", pytest.param("main_ppo", marks=pytest.mark.stack)])
def test_plan_and_the_launch_warn_and_go_on(tmp_path, command):
    folder = published.config_only(tmp_path, "Moonlight-16B")
    line = [*GRPO, f"{MODEL}.path={folder}", f"{ROLLOUT}.name=sglang_fast", MISPLACED, "+trainer.total_epoch=1"]
    if command == "plan":
        said = "\n".join(question_for(CommandLine(None, line), None, 80).warnings)
    else:
        code = (
            "import ray, runpy, sys; ray.init = lambda **_: sys.exit('Ray would start'); "
            "runpy.run_module('verl.trainer.main_ppo', None, '__main__', True)"
        )
        line += [f"{ACTOR}.ppo_micro_batch_size_per_gpu=1", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=1"]
        done = subprocess.run([sys.executable, "-c", code, *line], capture_output=True, text=True, cwd=tmp_path)
        said = done.stdout + done.stderr
        assert "Ray would start" in said, said
    assert said.count(f"megatron.extra.{LAST}") == said.count(f"Write +{TRANSFORMER}.{LAST}=13") == 1
    assert said.count("Did you mean trainer.total_epochs?") == 1
