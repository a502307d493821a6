"""Under any other name than "sglang", verl sends raw frames. See https://github.com/verl-project/verl/pull/7802"""

from __future__ import annotations

from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.names import ROLLOUT, is_ours
from verl_sglang_fast.glue.verl09 import seams


def send_processed_video(verls_generate: Function, client: object, *args: object, **kwargs: object) -> object:
    if is_ours(client, f"config.{ROLLOUT}") and seams.PROCESSED_VIDEO.exists and seams.GENERATE.exists:
        kwargs["video_data"] = kwargs.get("mm_processor_output")
    return verls_generate(client, *args, **kwargs)
