"""Curation: measuring, filtering, ranking and selecting candidates, and extracting their cut-outs."""
