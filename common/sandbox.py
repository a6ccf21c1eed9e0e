"""The released name of envs.sandbox. Both names give the one module."""

import sys

import envs.sandbox
from envs.sandbox import *  # noqa: F403  (for type checkers, which do not follow the next line)

sys.modules[__name__] = envs.sandbox
