"""What SGLang 0.4.8.post1 has and 0.4.6.post5 lacks."""

from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput
from sglang.srt.server_args import ServerArgs

HAS_LOADER_HOOK = hasattr(ServerArgs, "custom_weight_loader")
HAS_FUSION_SWITCH = hasattr(ServerArgs, "disable_shared_experts_fusion")
HAS_MEMORY_TAGS = hasattr(ResumeMemoryOccupationReqInput, "tags")
