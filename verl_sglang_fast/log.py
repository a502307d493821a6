"""The package's logger."""

import logging

logger = logging.getLogger("verl_sglang_fast")
# verl sets the root logger to WARNING and SGLang to ERROR, which would hide the start-up block.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
