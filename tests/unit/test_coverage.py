"""Each engine parameter has its value from the syncs or from the files. Otherwise no pass may use it."""

import pytest
import torch
from harness.toy import Holder, Pair, raw_copy
from safetensors.torch import save_file

from verl_sglang_fast.errors import NotDirect, SyncError
from verl_sglang_fast.glue.sglang.start import randomise_only_parameters
from verl_sglang_fast.receiver.coverage import Start, set_start
from verl_sglang_fast.receiver.passes import PassWatch

TRACED_OR_NOT = pytest.mark.parametrize(
    "how", [{}, {"path": "stream"}, {"trainer": NotDirect("as FSDP1")}], ids=["direct", "stream", "untraced"]
)


def matrices(*names):
    return {name: torch.rand(8, 8) for name in names}


def load(model, weights):
    """It joins q, k and v, and skips a name that it does not know."""
    for name, tensor in weights:
        if name in ("q", "k", "v"):
            model.qkv.data["qkv".index(name)] = tensor
        elif hasattr(model, name):
            getattr(model, name).data.copy_(tensor)


class Engine(Holder):
    def __init__(self, folder, files, use=lambda model: None, loader=load, is_dummy=True):
        super().__init__({"qkv": torch.rand(3, 8, 8), **matrices("bias")}, loader)
        self.use = use
        save_file(files, folder / "model.safetensors")
        set_start(self, Start(PassWatch(self, lambda: "one kind"), folder, is_dummy))

    def forward(self):
        return self.use(self)


@TRACED_OR_NOT
@pytest.mark.parametrize("untrained", ["bias", "k"])
def test_what_the_trainer_lacks_is_read_from_the_files_and_survives_sleep(tmp_path, how, untrained):
    files = matrices("q", "k", "v", "bias")
    trainer = Holder(matrices(*files.keys() - {untrained}))
    engine = Engine(tmp_path, files, lambda model: model.qkv + model.bias)
    pair = Pair(trainer, engine, **how)
    for _ in range(3):
        pair.sync()
        meant = files | dict(trainer.named_parameters())
        assert engine().equal(torch.stack([meant[name] for name in "qkv"]) + meant["bias"])
        trainer.q.data.uniform_()
        pair.sleep_and_wake()


def test_a_files_tensor_under_another_name_does_not_replace_a_trained_one(tmp_path):
    trainer = Holder(matrices(*"qkv"))
    engine = Engine(tmp_path, {"qkv": torch.rand(3, 8, 8), **matrices("bias")})
    Pair(trainer, engine, trainer=NotDirect("the files are read after the sync")).sync()
    assert engine.qkv.equal(torch.stack(list(trainer.parameters())))


USES = {
    "an operation": lambda model: model.bias + 1,
    "its data": lambda model: model.bias.data,
    "a kernel, by its address": lambda model: model.bias.data_ptr(),
}


@TRACED_OR_NOT
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_pass_that_uses_what_nothing_has_raises(tmp_path, how, use):
    engine = Engine(tmp_path, matrices(*"qkv"), use)
    Pair(Holder(matrices(*"qkv")), engine, **how).sync()
    with pytest.raises(SyncError, match="computes with bias, which gets no value"):
        engine()


def test_a_use_before_the_sync_counts_since_a_cuda_graph_would_repeat_it(tmp_path):
    engine = Engine(tmp_path, matrices("q", "v", "bias"), lambda model: model.qkv.sum())
    engine()
    with pytest.raises(SyncError, match="computes with part of qkv"):
        Pair(Holder(matrices("q", "v", "bias")), engine)


@TRACED_OR_NOT
def test_a_parameter_that_no_pass_reads_needs_no_value(tmp_path, how):
    trainer = Holder(matrices(*"qkv"))
    engine = Engine(tmp_path, matrices(*"qkv"), lambda model: model.qkv[0].to(model.bias.dtype)[: len(model.bias)])
    engine()
    Pair(trainer, engine, **how).sync()
    assert engine().equal(trainer.q) and type(engine.bias) is torch.nn.Parameter


@pytest.mark.parametrize("is_dummy", [True, False])
def test_the_files_cannot_serve_for_what_is_trained_and_left_out_of_the_export(tmp_path, is_dummy):
    trainer = Holder(matrices("q", "k", "v", "offset")).requires_grad_()
    engine = Engine(tmp_path, matrices("q", "k", "v", "bias"), is_dummy=is_dummy)
    with pytest.raises(SyncError, match="engine's bias, and no copy of the trainer's offset reaches"):
        Pair(trainer, engine, lambda source: list(source.named_parameters())[:3])


@TRACED_OR_NOT
def test_nor_for_what_is_exported_under_a_name_that_the_loader_skips(tmp_path, how):
    engine = Engine(tmp_path, matrices("q", "k", "v", "bias"))
    with pytest.raises(SyncError, match="engine's bias, and no copy of the trainer's offset reaches"):
        Pair(Holder(matrices("q", "k", "v", "offset")), engine, **how).sync()


@TRACED_OR_NOT
@pytest.mark.parametrize("names", [("qkv", "bias"), ("qkv",)])
def test_poison_shows_what_is_left_out_where_no_dry_run_can(tmp_path, how, names):
    def by_a_kernel(model, weights):
        for name, tensor in weights:
            tensor.data_ptr() or 1 / 0  # a dry run's tensors have no address
            raw_copy(getattr(model, name), tensor)

    tensors = {"qkv": torch.rand(3, 8, 8), **matrices("bias")}
    engine = Engine(tmp_path, tensors, lambda model: model.bias + 0, by_a_kernel)
    Pair(Holder({name: tensors[name] for name in names}), engine, **how).sync()
    if "bias" in names:
        assert engine().equal(tensors["bias"])
    else:
        with pytest.raises(SyncError, match="computes with bias"):
            engine()


def test_a_dummy_load_leaves_a_constant_buffer_as_it_was_built():
    model = Holder(matrices("a"))
    model.register_buffer("scale", torch.ones(4))
    randomise_only_parameters(lambda model: [tensor.fill_(9) for tensor in model.state_dict().values()], model)
    assert model.scale.tolist() == [1] * 4 and (model.a == 9).all()
