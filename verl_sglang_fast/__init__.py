"""Fast, bit-exact weight sync from a Megatron trainer to SGLang, as a verl plugin.

Every process that imports verl imports this module, so it must import nothing heavy.
"""

ROLLOUT_NAME = "sglang_fast"
PATHS_BY_CODE = ("stock", "stream", "direct")
"""The `sglang_fast/path` metric is a position in this, because verl's loggers take only numbers."""

# verl 0.5 reads no entry points. Its `external_lib` setting imports this package, which must be enough.
from verl_sglang_fast import plugin  # noqa: E402, F401
