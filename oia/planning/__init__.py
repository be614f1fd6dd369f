"""Sampling of occluders and of their size and position in front of a subject."""
