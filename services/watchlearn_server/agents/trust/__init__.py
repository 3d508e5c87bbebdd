"""The `trust` agent, which evaluates a clone of each teacher and follows the best."""
