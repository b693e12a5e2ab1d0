# Our recipe for S3DIS. Area 5 is left out; data.split=not-area-2 picks another fold.
# Its settings are adapted from the street recipes, and are tested only on generated rooms.
version: 1
data:
  sources: {s3dis: 1}
  hold_out: []  # ["Area_3/*"] selects the best model on that area
  kind: rooms
  licence: S3DIS's terms (non-commercial)
architecture:
  widths: [16, 64, 128, 256, 256]
  ratios: [4, 4, 4, 4, 2]
  encoding: relative
  stem_width: 32
  dropout: 0.2
preprocessing: {grid_size: 0.04, features: [height, shape, wide-shape, colour]}
augmentation:
  rotate: true
  flip: true
  scale: 0.1
  stretch: 0.05
  tilt: 0.5
  jitter: 0.005
  colour: 0.2
  drop_colour: 0.2
  mix: 0.3
training: {steps: 40000, crops: 8, crop_points: 32768, learning_rate: 0.005, density_weight: 0}
