"""Reading and writing images, disparity maps and depth maps."""
