"""`verl-sglang-fast demo`: GRPO on a tiny DeepSeek-V3 or a pretrained model, through the real `main_ppo`."""
