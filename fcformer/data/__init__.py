"""The training input pipeline: decoding, PK sampling and augmentation on the device."""
