"""Registers an environment whose package is not installed."""

import gymnasium

gymnasium.register("MissingPackage-v0", entry_point="watchlearn_missing_package:Environment")
