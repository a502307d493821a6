"""Engine ranks whose reference is a fresh load of a quantized checkpoint, with its back end's step afterwards."""

import re
from contextlib import suppress
from unittest import mock

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader import loader
from verl.utils.kernel.fp8_kernel import scaled_fp8_blockwise

from harness import family_ranks
from harness.oracle import bits, tensors_of
from verl_sglang_fast.glue.sglang.fp8 import restore_cache_scales


def quantized(tensor):
    if tensor.dim() > 2:
        return tuple(map(torch.stack, zip(*map(quantized, tensor), strict=True)))
    codes, scales = scaled_fp8_blockwise(tensor.bfloat16(), [128, 128])
    return codes, scales.reshape(scales.shape[:2])


class FreshlyLoadedRank(family_ranks.EngineRank):
    def load_reference(self, folder):
        """As SGLang's own loader does it: build, load, and only then let each back end rearrange."""
        weights = self._weights_in(folder)
        with mock.patch.object(loader.DefaultModelLoader, "_get_all_weights", lambda *args: iter(weights)):
            fresh = loader.DefaultModelLoader(LoadConfig()).load_model(
                model_config=self.config, device_config=DeviceConfig(self.device)
            )
        self.expected[folder] = {name: bits(tensor) for name, tensor in tensors_of(fresh).items()}


class Fp8EngineRank(FreshlyLoadedRank):
    def load_reference(self, folder):
        """What no load writes keeps the values that the engine started with, as do the KV cache's scales."""
        started = self._build()
        restore_cache_scales(started)
        initialise = loader._initialize_model

        def build(*args, **kwargs):
            model = initialise(*args, **kwargs)
            old = started.state_dict()
            for name, tensor in model.state_dict().items():
                if name in old and old[name].shape == tensor.shape:
                    tensor.copy_(old[name])
            return model

        self._weights_in(folder)  # it builds a model too
        with mock.patch.object(loader, "_initialize_model", build):
            super().load_reference(folder)

    def _weights_in(self, folder):
        """A matrix is in FP8 if, loaded by itself for real, its values turn up in an FP8 tensor of some rank."""
        weights = dict(super()._weights_in(folder))
        self.in_fp8 = getattr(self, "in_fp8", None) or self._find_in_fp8(weights)
        sent = []
        for name, tensor in weights.items():
            if name in self.in_fp8:
                sent += zip((name, f"{name}_scale_inv"), quantized(tensor), strict=True)
            else:
                sent.append((name, tensor))
        return sent

    def _find_in_fp8(self, weights):
        """Each kind of matrix is marked by a code of its own."""
        kind = {name: re.sub(r"\d+", "N", name) for name, tensor in weights.items() if tensor.dim() > 1}
        marks = {each: number for number, each in enumerate(sorted(set(kind.values())), 8)}
        marked = {name: torch.full_like(weights[name], marks[kind[name]], dtype=torch.uint8) for name in kind}
        model = self._build()
        narrow = [
            each.data.view(torch.uint8).zero_() for each in model.parameters() if each.dtype == torch.float8_e4m3fn
        ]
        sent = {name: tensor.clone() for name, tensor in weights.items()}  # a loader may change them
        sent |= {name: codes.view(torch.float8_e4m3fn) for name, codes in marked.items()}
        with suppress(AssertionError):  # one loader ends by asking for the scales
            model.load_weights(sent.items())
        seen = torch.zeros(256, dtype=torch.int64)
        for codes in narrow:
            seen += codes.flatten().cpu().bincount(minlength=256)
        torch.distributed.all_reduce(seen)
        return {name for name in kind if seen[marks[kind[name]]]}

    def count_in_fp8(self):
        return len(self.in_fp8)


class UnloadableRank(family_ranks.EngineRank):
    def load_reference(self, folder):
        """It has none."""


class TrtllmEngineRank(FreshlyLoadedRank):
    """Its experts are laid out for FlashInfer's TensorRT-LLM kernels, which are SGLang's default on Blackwell."""

    def __init__(self, *args):
        from sglang.srt.layers.moe import utils

        utils.MOE_RUNNER_BACKEND = utils.MoeRunnerBackend.FLASHINFER_TRTLLM
        super().__init__(*args)

    def shape_of_experts(self):
        return tuple(self.model.model.layers[1].mlp.experts.w13_weight.shape)


class MarlinEngineRank(Fp8EngineRank):
    """Its linear layers are packed for Marlin, which SGLang chooses for FP8 on cards older than Ada."""

    def __init__(self, *args):
        from sglang.srt.layers.quantization import fp8, marlin_utils_fp8

        def repack(b_q_weight, size_k, **_):
            """In place of the kernel, which gives another order of the same bytes in this shape."""
            return b_q_weight.flip(0).reshape(size_k // 16, -1)

        marlin_utils_fp8.gptq_marlin_repack = repack
        marlin_utils_fp8.marlin_make_workspace = lambda device: torch.zeros(108, dtype=torch.int32, device=device)
        fp8.Fp8LinearMethod.use_marlin = property(lambda method: True, lambda method, value: None)
        super().__init__(*args)

    def dtype_of_a_matrix(self):
        return self.model.model.layers[0].mlp.down_proj.weight.dtype

    def _find_in_fp8(self, weights):
        """A packed layer takes no load."""
        return {name for name in weights if "_proj" in name}
