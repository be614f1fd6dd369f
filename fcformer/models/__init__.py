"""The FCFormer and FRT networks, their modules and their losses."""
