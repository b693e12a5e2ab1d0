"""One module for each `pc3d` command."""
