"""Fast, bit-exact weight sync from a Megatron trainer to SGLang, as a verl plugin.

Every process that imports verl imports this module, so it must import nothing heavy.
"""

from verl_sglang_fast.registration import register_on_import

__version__ = "0.2.0"

ROLLOUT_NAME = "sglang_fast"
PATHS_BY_CODE = ("stock", "stream", "direct")
"""The `sglang_fast/path` metric is a position in this, because verl's loggers take only numbers."""

register_on_import()
