"""The agent interface, the algorithms and their policies."""
