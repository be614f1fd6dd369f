"""Devices and files of weights. The rest of `fcformer_io` never imports torch."""
