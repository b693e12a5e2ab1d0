"""One module for each stereo network, starting with its configuration."""
