"""The `verl.plugins` entry point. verl imports it in the middle of `import verl`, in every process."""

from importlib import import_module

from verl_sglang_fast.registration import register

register(import_module("verl"))
