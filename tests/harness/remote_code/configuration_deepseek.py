"""Like the published one, it keeps config.json's fields as they are and derives none."""

from transformers.configuration_utils import PretrainedConfig


class DeepseekV3Config(PretrainedConfig):
    model_type = "deepseek_v3"

    def __init__(self, rope_theta=10000.0, rope_scaling=None, pad_token_id=None, **fields):
        self.rope_theta = rope_theta
        self.rope_scaling = rope_scaling
        self.max_position_embeddings = fields.pop("max_position_embeddings", 4096)
        super().__init__(pad_token_id=pad_token_id, **fields)
