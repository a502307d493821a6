"""The check of the engine's probabilities against the trainer's, around a stand-in for the actor's pass."""

import logging
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from verl.workers.engine.base import BaseEngine

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.verl09.trainer.agreement import check_first_step
from verl_sglang_fast.glue.verl09.trainer.registry import subclass_of
from verl_sglang_fast.log import logger

LENGTHS, PROMPT = (4, 2), 3


@pytest.fixture(autouse=True)
def one_rank(monkeypatch, caplog):
    monkeypatch.setattr("verl_sglang_fast.glue.verl09.trainer.agreement.get_device_id", lambda: "cpu")
    caplog.set_level(logging.INFO, logger.name)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def nested(value, extra=0):
    values = value if isinstance(value, tuple) else (value, value)
    rows = [torch.full((length + extra,), each) for length, each in zip(LENGTHS, values, strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


class Engine(BaseEngine):
    def forward_backward_batch(self, data, loss_function, forward_only):
        return loss_function(model_output={"log_probs": nested(-2.0, PROMPT)}, data=data)


class Worker:
    def __init__(self, **settings):
        rollout = {"calculate_log_probs": True, "temperature": 1.0, "top_p": 1.0, **settings}
        self.config = SimpleNamespace(rollout=OmegaConf.create(rollout))
        self.engine = subclass_of(Engine, "stock")()
        self.engine.first_step = check_first_step(self)

    def update_weights(self, global_steps=None):
        pass

    def train(self, engines, versions=(None, None)):
        """The trainer's log-probability is -2 for every token."""
        prompts = torch.nested.as_nested_tensor([torch.ones(PROMPT)] * 2, layout=torch.jagged)
        fields = {"prompts": prompts, "responses": nested(1), "response_mask": nested(1)}
        versions = NonTensorStack.from_list([{"min_global_steps": version} for version in versions])
        data = TensorDict({**fields, "rollout_log_probs": nested(engines), "extra_fields": versions}, batch_size=2)
        return self.engine.forward_backward_batch(data, lambda **_: "the loss", forward_only=False)


def test_a_small_difference_is_logged_once_and_changes_nothing(caplog):
    worker = Worker()
    assert worker.train(-2.25) == "the loss"
    worker.update_weights(1)
    assert worker.train(-9.0) == "the loss"
    assert caplog.text.count("are within 0.2500 of the trainer's") == 1


@pytest.mark.parametrize(("engines", "words"), [(-3.0, "-3.000 by the engine and -2.000 by"), (math.nan, "nan apart")])
def test_a_gross_difference_raises_with_both_figures(engines, words):
    with pytest.raises(SyncError, match=f"{words}.*Likely causes"):
        Worker().train(engines)


@pytest.mark.parametrize("settings", [{"top_p": 0.5}, {"custom": {"sglang_fast": {"max_logprob_gap": 2}}}])
def test_the_bound_follows_the_settings(settings):
    assert Worker(**settings).train(-1.0) == "the loss"


def test_tokens_that_no_engine_sampled_do_not_count(caplog):
    Worker().train((0.0, -2.125))
    assert "are within 0.1250" in caplog.text


def test_after_a_resume_it_waits_for_samples_of_the_weights_that_the_trainer_has():
    worker = Worker()
    worker.update_weights(7)
    worker.train(-9.0, versions=(5, 6))
    worker.train(-9.0, versions=(7, 7))  # the trainer has moved on
    worker.update_weights(8)
    with pytest.raises(SyncError, match=r"-5\.000 by the engine"):
        worker.train((-9.0, -5.0), versions=(7, 8))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"calculate_log_probs": False}])
def test_a_job_that_cannot_be_checked_says_so(caplog, settings):
    assert Worker(**settings).train(-9.0) == "the loss"
    assert "are not compared with the trainer's, because rollout." in caplog.text
