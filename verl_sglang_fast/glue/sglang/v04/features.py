"""What SGLang 0.4.8.post1 has and 0.4.6.post5 lacks."""

from verl_sglang_fast.glue.sglang.v04 import seams

HAS_LOADER_HOOK = seams.LOADER_HOOK.exists
HAS_FUSION_SWITCH = seams.FUSION_SWITCH.exists
HAS_MEMORY_TAGS = seams.MEMORY_TAGS.exists
