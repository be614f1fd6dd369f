"""FRT's two recovery stages, which work on the features of either network. See docs/frt.md."""
