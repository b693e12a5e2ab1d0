"""Data sets of labelled point clouds."""
