"""Data sets of stereo pairs with ground-truth disparity."""
