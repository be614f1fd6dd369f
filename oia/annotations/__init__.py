"""Annotated data sets: finding each image's labels, pasting before its instances, and editing the labels."""
