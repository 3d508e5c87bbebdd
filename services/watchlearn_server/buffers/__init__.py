"""Fixed-size storage for transitions, trajectories and demonstrations."""
