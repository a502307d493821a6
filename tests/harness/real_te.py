"""Trainer ranks whose layers are Transformer Engine's own."""

from harness import adam_rank, family_ranks, offload_rank, stepping_ranks, te_adam


class MegatronRank(family_ranks.MegatronRank):
    def __init__(self, *args):
        super().__init__(*args)
        assert self.layers_from("transformer_engine.pytorch"), "no layer is Transformer Engine's"
        assert not self.layers_from("verl_sglang_fast.portable.te_layers"), "some layers are stand-ins"

    def layers_from(self, package):
        """The names of its classes that the model's layers have or inherit from."""
        classes = {kind for _, layer in self.named("modules") for kind in type(layer).__mro__}
        return {kind.__name__ for kind in classes if kind.__module__.startswith(package)}

    def parameter_classes(self):
        return {type(parameter).__name__ for _, parameter in self.named("parameters")}


class SteppingMegatronRank(MegatronRank, stepping_ranks.MegatronRank):
    def __init__(self, *args):
        te_adam.install()
        super().__init__(*args)


class OffloadRank(offload_rank.OffloadRank):
    def __init__(self, *args):
        te_adam.install()
        super().__init__(*args)

    def state_dtypes(self):
        return {tensor.dtype for tensor in offload_rank.optimizer_state(self.trainers["actor"])}


class AdamRank(adam_rank.AdamRank):
    def __init__(self, *args):
        te_adam.install()
        super().__init__(*args)
