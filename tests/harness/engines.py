"""verl's trainers, made as a worker of our job makes them."""

import os

from verl.workers.engine import EngineRegistry

from verl_sglang_fast.glue.verl09 import variables
from verl_sglang_fast.glue.verl09.trainer.worker import before_models_are_built


def new_engine(backend, offload_mode, model_config, *configs):
    os.environ[variables.ENGINE_VENDOR] = variables.vendor_for(offload_mode)
    before_models_are_built()
    return EngineRegistry.new(model_config.model_type, backend, model_config, *configs)
