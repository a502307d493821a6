"""Parts of a job that write down what its engines answer, so that a test can hold it against transformers."""

import asyncio
import json
import os
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import aiohttp
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

from harness.conversation import Conversation


def _write_down(suffix="", **answer):
    with open(os.environ["WITNESSED"] + suffix, "a") as file:
        file.write(json.dumps(answer) + "\n")


class WitnessedTurn(SingleTurnAgentLoop):
    """Notes each sample that one version of the weights made from start to end."""

    async def run(self, sampling_params, **sample):
        output = await super().run(sampling_params, **sample)
        first, last = (output.extra_fields[f"{end}_global_steps"] for end in ("min", "max"))
        if first == last:
            _write_down(
                version=first, prompt=output.prompt_ids, tokens=output.response_ids, logprobs=output.response_logprobs
            )
        return output


class AcrossASync(WitnessedTurn):
    """One more request, which is long enough to meet a sync, is always running. It notes the versions of each."""

    endless = None

    async def run(self, sampling_params, **sample):
        if AcrossASync.endless is None:
            AcrossASync.endless = asyncio.ensure_future(self._generate_for_ever())
        return await super().run(sampling_params, **sample)

    async def _generate_for_ever(self):
        sampling = {"max_new_tokens": 200, "ignore_eos": True}
        while True:
            output = await self.server_manager.generate(uuid.uuid4().hex, prompt_ids=[5, 6], sampling_params=sampling)
            first, last = (output.extra_fields[f"{end}_global_steps"] for end in ("min", "max"))
            _write_down(".spans", first=first, last=last)


class WitnessedConversation(Conversation):
    """Notes each turn, of which none ends early."""

    async def run(self, sampling_params, **sample):
        client, name = self.server_manager, f"{sample.get('uid')}/{sample.get('session_id', uuid.uuid4())}"

        async def generate(request_id, prompt_ids, sampling_params):
            sent = time.time()
            answer = await client.generate(request_id, prompt_ids=prompt_ids, sampling_params=sampling_params)
            first, last = (answer.extra_fields[f"{end}_global_steps"] for end in ("min", "max"))
            made = {"prompt": prompt_ids, "tokens": answer.token_ids, "logprobs": answer.log_probs}
            versions = {"version": first if first == last else None, "span": [first, last]}
            _write_down(sample=name, sent=sent, done=time.time(), **versions, **made)
            return answer

        self.server_manager = SimpleNamespace(generate=generate)
        return await super().run({**sampling_params, "ignore_eos": True}, **sample)


class HalfAreLate(WitnessedConversation):
    """A trainer whose mini-batch is half a batch steps on the others first."""

    async def run(self, sampling_params, **sample):
        if sample["index"] % 2:
            await asyncio.sleep(8)
            Path(os.environ["WITNESSED"]).with_name("late").touch()
        return await super().run(sampling_params, **sample)


class WitnessedRoutes(SingleTurnAgentLoop):
    """Notes each sample's routes. In the second step it then gives the trainer false ones."""

    async def run(self, sampling_params, **sample):
        output = await super().run(sampling_params, **sample)
        version, routes = output.extra_fields["max_global_steps"], output.routed_experts
        _write_down(version=version, tokens=output.prompt_ids + output.response_ids, routes=routes.tolist())
        if version == 1:
            output.routed_experts = routes ^ 1
        return output


class Judge(NaiveRewardManager):
    """Has the reward model continue each response. verl's own managers need fields that a colocated one lacks."""

    async def run_single(self, data):
        prompt = data[0].batch["responses"].tolist()
        request = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
        async with (
            aiohttp.ClientSession(raise_for_status=True) as session,
            session.post(f"http://{self.reward_router_address}/generate", json=request) as response,
        ):
            logprobs, tokens, _ = zip(*(await response.json())["meta_info"]["output_token_logprobs"], strict=True)
        _write_down(prompt=prompt, tokens=tokens, logprobs=logprobs)
        text = self.tokenizer.decode(prompt, skip_special_tokens=True)
        return {"reward_score": self.compute_score("", text, "") + logprobs[0] / 100}
