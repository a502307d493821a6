"""`verl-sglang-fast demo`: GRPO on a tiny DeepSeek-V3, through the real `verl.trainer.main_ppo`."""
