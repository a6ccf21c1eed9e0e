"""The released name of envs.dockerfile. Both names give the one module."""

import sys

import envs.dockerfile
from envs.dockerfile import *  # noqa: F403  (for type checkers, which do not follow the next line)

sys.modules[__name__] = envs.dockerfile
