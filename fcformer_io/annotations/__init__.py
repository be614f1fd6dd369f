"""One reader and one writer for each annotation format, shared by `oil`, `oia` and pose estimation."""
