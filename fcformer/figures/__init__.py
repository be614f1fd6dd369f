"""The figures, HTML report and model card of a run."""
