"""An agent loop of several turns. A random model never writes a tool call, so here the user always answers."""

from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

ANSWERS, ANSWER_TOKENS = 3, 3


class Conversation(AgentLoopBase):
    async def run(self, sampling_params, **sample):
        prompt = await self.ct_build_initial_tokens(list(sample["raw_prompt"]))
        request, users = uuid4().hex, self.tokenizer.encode("?", add_special_tokens=False)
        tokens, sampled, logprobs, turns = [], [], [], 0
        for number in range(ANSWERS):
            if number:
                tokens += users
                sampled += [0] * len(users)
                logprobs += [0.0] * len(users)
            # Each turn starts from the last one's prefix, which the engine has cached.
            answer = await self.server_manager.generate(
                request_id=request,
                prompt_ids=prompt + tokens,
                sampling_params={**sampling_params, "max_new_tokens": ANSWER_TOKENS},
            )
            tokens += answer.token_ids
            sampled += [1] * len(answer.token_ids)
            logprobs += answer.log_probs
            turns += 2 * bool(answer.token_ids)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=tokens,
            response_mask=sampled,
            response_logprobs=logprobs,
            num_turns=turns,
            metrics={},
            extra_fields=answer.extra_fields,
        )
