# Our recipe for Toronto-3D. L002 is left out. Its settings are adapted from the street recipes, and are
# tested only on generated tiles.
version: 1
data:
  sources: {toronto3d: 1}
  hold_out: []  # [L004] selects the best model on that tile
  kind: mobile laser scans of a street
  licence: Toronto-3D's terms (non-commercial)
architecture:
  widths: [16, 64, 128, 256, 256]
  ratios: [4, 4, 4, 4, 2]
  encoding: relative
  stem_width: 32
  dropout: 0.2
preprocessing: {grid_size: 0.06, features: [height, shape, wide-shape, intensity, colour]}
augmentation:
  rotate: true
  flip: true
  scale: 0.1
  stretch: 0.05
  tilt: 1
  thin: 0.2
  intensity: 0.08
  drop_intensity: 0.05
  colour: 0.2
  drop_colour: 0.1
  mix: 0.3
training: {steps: 30000, crops: 6, crop_points: 49152, learning_rate: 0.005}
variants:
  short:  # a smaller network and schedule, for a CPU
    - "architecture={widths: [16, 32, 64, 96, 128], ratios: [4, 4, 4, 4, 2], encoding: relative, stem_width: 32, dropout: 0.2}"
    - "training={steps: 3000, crops: 2, crop_points: 8192}"
