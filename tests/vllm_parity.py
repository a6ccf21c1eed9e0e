"""Under torchrun: rloo_ebm.py, which after each weight sync also prints how far vLLM is from the trainer."""

import torch

import rloo_ebm as ebm
from common.config import launch

PROMPT = list(range(100, 400))  # Longer than a cache block, so that a stale prefix cache would show.
build, wake, built = ebm.Models, ebm.Benchmarks.wake_vllm, []


def wake_and_compare(self, lm, device):
    from vllm import SamplingParams

    wake(self, lm, device)
    sampling = SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True, seed=0)
    output = self.llm.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)[0].outputs[0]
    theirs = torch.tensor([top[token].logprob for top, token in zip(output.logprobs, output.token_ids, strict=True)])
    row = torch.tensor([[*PROMPT, *output.token_ids]])
    ours, _ = built[0].policy(ebm.Rows(torch.stack([row, 0 * row, 0 * row]), [], self.args), None, 1, True)
    built[0].reshard()
    print(f"largest difference {(ours[0, -8:] - theirs).abs().max().item()};", flush=True)


def start_with_room(self, *args, start=ebm.Benchmarks.start_vllm):
    self.length = 512
    start(self, *args)


ebm.Models = lambda *args: built.append(build(*args)) or built[0]
ebm.Benchmarks.wake_vllm, ebm.Benchmarks.start_vllm = wake_and_compare, start_with_room
launch(ebm.main, ebm.Args)
