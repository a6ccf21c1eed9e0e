"""Under torchrun: call sft.main for each list of flags in a JSON list."""

import json
import sys

import torch.distributed as dist

import sft
from common.config import parse_args

for argv in json.loads(sys.argv[1]):
    sft.main(parse_args(sft.Args, argv))
dist.destroy_process_group()
