"""Jobs that combine training with evaluation and figures: `train` and `ablate`."""
