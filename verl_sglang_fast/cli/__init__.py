"""The `verl-sglang-fast` command, with a folder for each subcommand."""

from verl_sglang_fast.cli.commands import main

__all__ = ["main"]
