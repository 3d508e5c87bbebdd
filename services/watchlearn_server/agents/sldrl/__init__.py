"""SLDRL (Erbas and Gulen 2026): DQN with the extra actions imitate and enact."""
