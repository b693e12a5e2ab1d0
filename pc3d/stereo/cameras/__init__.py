"""Camera models, the stereo rig, calibration and rectification."""
