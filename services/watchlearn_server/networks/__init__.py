"""The network interface, its implementations, the optimiser and the losses."""
