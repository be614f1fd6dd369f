"""Readers of a library's inputs. Each module adds one kind of input to an `oil.source.Source`."""
