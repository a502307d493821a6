"""The public name of the module that holds `FastMegatronSGLangShardingManager`."""

import sys

from verl_sglang_fast.integrations.verl.v05 import manager
from verl_sglang_fast.integrations.verl.v05.manager import FastMegatronSGLangShardingManager, FastSGLangRollout

__all__ = ["FastMegatronSGLangShardingManager", "FastSGLangRollout"]

# One module under both names, so that a class which a user's code replaces here is the one that verl builds.
sys.modules[__name__] = manager
