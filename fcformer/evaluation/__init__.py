"""Judging a model on a data set (`eval`, `stress`), and the data set itself (`check`)."""
