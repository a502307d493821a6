"""The `verl.plugins` entry point. verl imports it in the middle of `import verl`, in every process."""

from verl_sglang_fast.registration import register

register()
