"""Stereo sequences: frame discovery, poses, odometry and fusion into one map."""
