"""Toy trainers and engines that are put together at random from ordinary operations, state and aliasing.

Every tensor is a square of one size, so any operation can follow any other.
"""

from dataclasses import dataclass
from functools import cache
from random import Random
from types import SimpleNamespace

import torch
from torch import nn

from harness.toy import Holder, raw_copy
from verl_sglang_fast.kernels.pointers import bytes_at
from verl_sglang_fast.transport.ipc import shared_memory

CPU = torch.device("cpu")
SIDE = 8
ROWS = torch.tensor([3, 1, 2, 0, 7, 6, 4, 5])


def through_raw_kernel(tensor):
    result = torch.zeros(SIDE, SIDE, dtype=tensor.dtype)
    raw_copy(result, tensor)
    return result


MOVES = {
    "t": torch.t,
    "clone": torch.clone,
    "contiguous": torch.Tensor.contiguous,
    "bfloat16": torch.Tensor.bfloat16,
    "float": torch.Tensor.float,
    "empty_like": lambda x: torch.empty_like(x).copy_(x),
    "as it lies": lambda x: x.clone().as_strided((SIDE, SIDE), (SIDE, 1)),
    "rows": lambda x: x[ROWS],
    "rows as it lies": lambda x: x[ROWS].as_strided((SIDE, SIDE), (SIDE, 1)),
    "cat": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "stack": lambda x: torch.stack(x.chunk(2), 1).reshape(SIDE, SIDE),
    "permute": lambda x: x.reshape(2, 4, 4, 2).permute(2, 0, 3, 1).reshape(SIDE, SIDE),
    "pad": lambda x: nn.functional.pad(x[1:, :-2], (2, 0, 0, 1)),
    "add": lambda x: x + 1,
    "neg": torch.neg,
}
OTHERS = {
    "mul": lambda x: x * 2,
    "flip": lambda x: x.flip(0),
    "broadcast": lambda x: x[:1].expand(SIDE, SIDE).contiguous(),
    "item": lambda x: x.t() if x[0, 0].item() > 1 else x,
    "tolist": lambda x: x.t() if x.float().tolist()[0][0] > 1 else x,
    "raw": through_raw_kernel,
}
STARTS = {
    "zeros": lambda: torch.zeros(SIDE, SIDE),
    "ones": lambda: torch.ones(SIDE, SIDE),
    "equal": lambda: torch.arange(SIDE * SIDE).view(SIDE, SIDE) / 4,
}


def draw_operations(random):
    return [random.choice(list(OTHERS if random.random() < 0.04 else MOVES)) for _ in range(random.randint(0, 3))]


def apply(operations, tensor):
    for name in operations:
        tensor = (MOVES | OTHERS)[name](tensor)
    return tensor


def draw(random, **weights):
    return random.choices(list(weights), list(weights.values()))[0]


@dataclass
class Slot:
    name: str
    dtype: torch.dtype
    memory: str
    place: str = "parameter"


def draw_slots(random, prefix, pointers, **memories):
    dtypes = [torch.float32, torch.bfloat16]
    return [
        Slot(
            f"{prefix}{number}",
            random.choice(dtypes),
            draw(random, own=4, transposed=2, flat=3, tied=1, **memories),
            draw(random, **pointers) if number else "parameter",
        )
        for number in range(random.randint(1, 4))
    ]


@cache
def shareable_block(number):
    """The engine reads such memory in place, as it reads a GPU's. Each trainer takes it over from the last."""
    return shared_memory(CPU).allocate(4 * SIDE * SIDE)


def build(slots, start, loader=None):
    model, flats, last = Holder({}, loader), {}, None
    model.helper, model.listed = SimpleNamespace(), {}
    for number, slot in enumerate(slots):
        tensor = STARTS[start]().to(slot.dtype)
        if slot.memory == "transposed":
            tensor = tensor.t().contiguous().t()
        elif slot.memory == "flat":
            flat = flats.setdefault(slot.dtype, torch.zeros(len(slots), SIDE, SIDE, dtype=slot.dtype))
            tensor = flat[number].copy_(tensor)
        elif slot.memory == "lendable":
            memory = bytes_at(shareable_block(number).address, tensor.nbytes, CPU)
            tensor = memory.view(slot.dtype).view(SIDE, SIDE).copy_(tensor)
        if slot.place == "parameter":
            tensor = last = last if slot.memory == "tied" and last is not None else nn.Parameter(tensor, False)
            model.add_module(slot.name, nn.Module())
        elif slot.place == "buffer":
            model.register_buffer(slot.name, tensor)
        put(model, slot, tensor)
    return model


def get(model, slot):
    if slot.place == "dict":
        return model.listed[slot.name]
    return getattr(*owner(model, slot))


def put(model, slot, tensor):
    if slot.place == "dict":
        model.listed[slot.name] = tensor
        return
    wrap = slot.place == "parameter" and not isinstance(tensor, nn.Parameter)
    setattr(*owner(model, slot), nn.Parameter(tensor, False) if wrap else tensor)


def owner(model, slot):
    if slot.place == "parameter":
        return getattr(model, slot.name), "weight"
    return (model.helper if slot.place == "helper" else model), slot.name


def write(model, slot, how, tensor):
    target = get(model, slot)
    if how == "copy":
        target.data.copy_(tensor)
    elif how == "half":
        target.data[:, SIDE // 2 :] = tensor[:, : SIDE // 2]
    elif how == "halves":
        for mine, theirs in zip(target.data.chunk(2), tensor.chunk(2), strict=True):
            mine.copy_(theirs)
    elif how == "padded":
        target.data.zero_()[:-1].copy_(tensor[:-1])
    elif how == "raw" and target.is_contiguous():
        raw_copy(target, tensor.to(target.dtype, copy=True))
    elif how == "rebind":
        put(model, slot, tensor.to(target.dtype).contiguous().clone())


class Case:
    """All that one seed decides."""

    def __init__(self, seed):
        self.seed = seed
        random = self.random = Random(seed)
        self.sources = draw_slots(random, "s", {"parameter": 5, "buffer": 1, "attribute": 1, "dict": 1}, exportable=5)
        self.targets = draw_slots(random, "t", {"parameter": 5, "buffer": 1, "attribute": 1, "dict": 1, "helper": 2})
        self.exports = {
            f"layers.{number // 2}.w{number}": (random.choice(self.sources), draw_operations(random))
            for number in range(random.randint(1, 4))
        }
        self.writes = [
            (
                random.choice(list(self.exports)),
                draw_operations(random),
                random.choice(self.targets),
                draw(random, copy=10, half=3, halves=3, padded=2, raw=1, rebind=1),
            )
            for _ in range(random.randint(1, 5))
        ]
        self.export_style = draw(random, plain=6, counting=2, scratch=2, caching=1)
        self.load_style = draw(random, plain=4, collecting=2, listing=2, deriving=2)
        self.starts = random.choice(list(STARTS)), random.choice(list(STARTS))
        self.starts_loaded = random.random() < 0.5
        self.path = draw(random, auto=5, stream=1)

    def __repr__(self):
        return "\n".join(f"{name}: {value}" for name, value in vars(self).items())

    def trainer(self):
        return build(self.sources, self.starts[0])

    def engine(self):
        model = build(self.targets, self.starts[1], self.load)
        model.seen, model.derived = [], torch.zeros(SIDE, SIDE)
        return model

    def export(self, model):
        scratch = torch.empty(SIDE, SIDE)
        for name, (slot, operations) in self.exports.items():
            tensor = apply(operations, get(model, slot).detach())
            if self.export_style == "counting":
                model.exported = getattr(model, "exported", 0) + 1
            elif self.export_style == "scratch":
                tensor = scratch.copy_(tensor)
            elif self.export_style == "caching":
                tensor = model.listed.setdefault(name, torch.empty_like(tensor)).copy_(tensor)
            yield name, tensor

    def load(self, model, weights):
        for name, tensor in list(weights) if self.load_style == "collecting" else weights:
            if self.load_style == "listing":
                model.seen.append(name)
            for wanted, operations, slot, how in self.writes:
                if wanted == name:
                    write(model, slot, how, apply(operations, tensor))
        if self.load_style == "deriving":
            model.derived.copy_(get(model, self.targets[0]).t())

    def draw_change(self):
        """Returns which end changes, and a function that changes a model of that end."""
        side = draw(self.random, nothing=5, trainer=1, engine=1)
        slots = self.sources if side == "trainer" else self.targets
        one, other, kind = self.random.choice(slots), self.random.choice(slots), self.random.randrange(4)

        def change(model):
            old = get(model, one)
            if kind == 0:
                old.data = old.data.clone()
            elif kind == 1:
                put(model, one, old.data.t().contiguous().t())
            elif kind == 2 and one.place == other.place:
                put(model, one, get(model, other))
                put(model, other, old)
            elif one.place == "parameter":
                setattr(model, one.name, Holder({"weight": old.data.clone()}))

        return side, change
