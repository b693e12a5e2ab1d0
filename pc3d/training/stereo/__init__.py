"""The stereo task and its crops."""
