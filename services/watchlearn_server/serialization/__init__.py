"""Checkpoints, agent files, their migrations, and ONNX export."""
