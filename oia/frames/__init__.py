"""Occlusion of whole frames: their targets, and the labels after pasting."""
