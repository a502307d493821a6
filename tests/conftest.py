import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # lets the kernel's own code run on the CPU


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def cache_of_our_own(tmp_path_factory):
    os.environ["VERL_SGLANG_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """checkpoints(architecture, **changes) gives two folders with different random weights, A and B."""
    made = {}

    def get(architecture, **changes):
        from verl_sglang_fast.portable.tiny_models import make_checkpoint

        key = architecture, repr(sorted(changes.items()))
        if key not in made:
            made[key] = [tmp_path_factory.mktemp(architecture) for _ in "AB"]
            for seed, folder in enumerate(made[key]):
                make_checkpoint(folder, architecture, seed, **changes)
        return made[key]

    return get
