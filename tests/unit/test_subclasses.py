"""Tensor subclasses among a trainer's parameters. tests/stack/test_transformer_engine.py syncs real ones."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor

from verl_sglang_fast.glue.megatron.subclasses import as_plain_tensors, why_not_plain


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("sharded", [False, True])
def test_a_subclass_is_named_also_inside_an_fsdp_shard(mesh, sharded):
    def model(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Shard(0)]) if sharded else tensor
        return nn.ParameterDict({"w": nn.Parameter(tensor)})

    plain, wrapped = model(torch.ones(4)), model(TwoTensor(torch.ones(4), torch.ones(4)))
    assert why_not_plain([plain]) is None
    assert "the trainer's w is a TwoTensor" in why_not_plain([plain, wrapped])


def test_only_subclasses_are_copied():
    class Other(torch.Tensor):
        pass

    plain = torch.arange(4.0)
    found = dict(as_plain_tensors([("plain", plain), ("other", plain.as_subclass(Other))]))
    assert found["plain"] is plain
    assert type(found["other"]) is torch.Tensor and found["other"].equal(plain)
