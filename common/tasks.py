"""The released name of envs.tasks. Both names give the one module."""

import sys

import envs.tasks
from envs.tasks import *  # noqa: F403  (for type checkers, which do not follow the next line)

sys.modules[__name__] = envs.tasks
