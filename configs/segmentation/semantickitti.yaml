# Our recipe for the whole of SemanticKITTI: one pass, as in lidar-street, with a finer grid,
# wider layers and a schedule for a GPU. It has not been run on the full data.
version: 1
data:
  sources: {semantickitti: 1}
  hold_out: []  # ["07/*"] selects the best model on that sequence
  kind: street scans from a car
  licence: CC BY-NC-SA 4.0 (non-commercial)
architecture:
  widths: [16, 64, 128, 256, 256]
  ratios: [4, 4, 4, 4, 3]
  encoding: relative
  stem_width: 32
  dropout: 0
preprocessing: {grid_size: 0.08, features: [height, shape, wide-shape, intensity]}
augmentation:
  rotate: true
  flip: true
  scale: 0.1
  stretch: 0.03
  tilt: 1
  intensity: 0.08
  drop_intensity: 0.05
  mix: 0.3
  paste: 3
  paste_classes: [bicycle, motorcycle, truck, other-vehicle, person, bicyclist, motorcyclist]
training: {steps: 100000, crops: 8, crop_points: 45056, learning_rate: 0.005}
