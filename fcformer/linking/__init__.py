"""Repair a tracker's IDs: split tracks that change identity, and join those that an occlusion or an exit broke."""
