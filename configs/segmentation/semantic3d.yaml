# Our recipe for Semantic3D. Its settings are adapted from the street recipes, and are tested only
# on generated scans.
version: 1
data:
  sources: {semantic3d: 1}
  hold_out: []  # [sg27_4, domfountain2] selects the best model on those scans
  kind: scans from a tripod
  licence: CC BY-NC-SA 3.0 (non-commercial)
architecture:
  widths: [16, 64, 128, 256, 256]
  ratios: [4, 4, 4, 4, 2]
  encoding: relative
  stem_width: 32
  dropout: 0.2
preprocessing: {grid_size: 0.08, features: [height, shape, wide-shape, colour]}
augmentation:
  rotate: true
  flip: true
  scale: 0.15
  stretch: 0.05
  tilt: 1
  thin: 0.2
  colour: 0.2
  drop_colour: 0.1
  mix: 0.3
  paste: 1
  paste_classes: [cars, scanning artefacts]
training: {steps: 40000, crops: 6, crop_points: 49152, learning_rate: 0.005}
