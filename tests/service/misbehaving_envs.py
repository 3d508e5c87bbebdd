"""An environment whose constructor does what its options say."""

import os
import time
from pathlib import Path

import gymnasium

from custom_envs import Match


class Misbehaving(Match):
    def __init__(self, source=None, seconds=0, mebibytes=0, exit_code=None):
        print("A line on standard output.", flush=True)
        time.sleep(seconds)
        self.blocks = [b"x" * 2**20 for _ in range(mebibytes)]
        if exit_code:
            os._exit(exit_code)
        size = int(Path(source).read_text()) if source else 1
        self.observation_space = gymnasium.spaces.Box(-1, 1, (size,))


gymnasium.register("Misbehaving-v0", Misbehaving)
