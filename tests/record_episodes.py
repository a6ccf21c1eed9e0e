"""Under torchrun: agent_rl.py, with every prompt given to vLLM and every trained batch pickled in a folder."""

import os
import pickle
import sys
from pathlib import Path

import agent_rl as rl
from common.config import launch

log = (Path(sys.argv.pop(1)) / f"rank{os.environ['RANK']}.pickle").open("wb", buffering=0)
add, share = rl.VllmEngine.add, rl.share_among_ranks
rl.VllmEngine.add = lambda engine, request: pickle.dump(request.tokens, log) or add(engine, request)
rl.share_among_ranks = lambda groups, *rest: pickle.dump(groups, log) or share(groups, *rest)
launch(rl.main, rl.Args)
