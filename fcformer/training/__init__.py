"""Optimization and checkpoints. Evaluation and reports are in `fcformer.workflows`."""
