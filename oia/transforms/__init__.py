"""`Occlude` and the baseline augmentations, as torchvision transforms."""
