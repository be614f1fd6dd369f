"""Detection and segmentation of objects in unlabeled images. Importing the miner or segmenter does not import torch."""
