"""Compositing of planned occluders onto one image or a batch, with harmonization."""
