"""The learning benchmark: steps to a target, with good and bad teachers. See docs/trust.md."""
