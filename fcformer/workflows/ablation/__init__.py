"""Reproduction of the papers' ablation tables."""
