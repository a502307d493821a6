"""`python -m verl_sglang_fast` is the `verl-sglang-fast` command."""

import sys

from verl_sglang_fast.cli import main

sys.exit(main())
