"""Open-set retrieval: gallery search, and calibration of the similarity threshold for a match.

The underscore keeps this package from shadowing the function `fcformer.search`.
"""
