"""Trainer ranks that take real optimizer steps, and tell which weights their next forward pass would use."""

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from harness import trainer_rank


def save_weights(weights, folder):
    weights = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights}
    if dist.get_rank() == 0:
        save_file(weights, folder / "model.safetensors")


class MegatronRank(trainer_rank.MegatronRank):
    def step(self, mini_batches):
        """Nested as verl's `train_mini_batch` nests it."""
        with self.engine.train_mode():
            for _ in range(mini_batches):
                with self.engine.train_mode(disable_auto_offload=True):
                    self.engine.optimizer_zero_grad()
                    self._backward()
                    self.engine.optimizer_step()

    def step_in_two_calls(self):
        """As verl's Tinker worker does."""
        with self.engine.train_mode(zero_grad_on_exit=False):
            self._backward()
        with self.engine.train_mode():
            self.engine.optimizer_step()

    def train_late_on_another_stream(self, folder):
        parameters = [parameter.data for _, parameter in self.named("parameters")]
        old = [parameter.clone() for parameter in parameters]
        self.load(folder)
        new = [parameter.clone() for parameter in parameters]
        torch._foreach_copy_(parameters, old)
        torch.cuda.synchronize()
        self.queued = new  # they must outlive the copies
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(4 * 10**9)
            torch._foreach_copy_(parameters, new)

    def sync_at_once(self):
        """Without verl's calls around it, which may happen to wait for the device."""
        self.sender.sync(iter(()))

    def _backward(self):
        """With made-up gradients and token counts, through Megatron's own hooks."""
        self._begin_forward()
        sum((parameter * torch.randn_like(parameter)).sum() for _, parameter in self.named("parameters")).backward()
        for name, buffer in self.named("buffers"):
            if name.endswith("local_tokens_per_expert"):
                buffer.copy_(torch.randperm(len(buffer)))
        finalize_model_grads(self.engine.module)

    def _begin_forward(self):
        for chunk in self.engine.module:
            for module, handle in chunk.remove_forward_pre_hook_handles.items():
                module._forward_pre_hooks[handle.id](module)

    def save_next_forwards_weights(self, folder):
        with self.engine.eval_mode():
            self._begin_forward()
            save_weights(self.engine.bridge.export_hf_weights(self.engine.module), folder)


class FsdpRank(trainer_rank.FsdpRank):
    def step(self, mini_batches):
        """It ends with a forward pass, which may leave the parameters unsharded."""
        with self.engine.train_mode():
            for _ in range(mini_batches):
                self.engine.optimizer_zero_grad()
                self._forward().float().square().mean().backward()
                self.engine.optimizer_step()
        with self.engine.eval_mode(), torch.no_grad():
            self._forward()

    def _forward(self):
        return self.engine.module(torch.randint(100, (1, 8), device=self.device), use_cache=False).logits

    def save_next_forwards_weights(self, folder):
        used = {}

        def note(prefix):
            return lambda module, *_: used.update(
                {name: parameter.clone() for name, parameter in module.named_parameters(prefix, recurse=False)}
            )

        # After FSDP's own hook, which has then gathered them.
        modules = self.engine.module.named_modules()
        hooks = [module.register_forward_pre_hook(note(prefix)) for prefix, module in modules]
        with self.engine.eval_mode(), torch.no_grad():
            self._forward()
        for hook in hooks:
            hook.remove()
        assert not any(isinstance(tensor, DTensor) for tensor in used.values())
        save_weights(used.items(), folder)
