# RandLA-Net on SemanticKITTI as its authors trained it: positions only, no augmentation.
# Days on a CPU; set training.minutes to compress the schedule.
version: 1
data:
  sources: {semantickitti: 1}
  hold_out: []
  kind: street scans from a car
  licence: CC BY-NC-SA 4.0 (non-commercial)
architecture: {widths: [16, 64, 128, 256], ratios: [4, 4, 4, 4], encoding: absolute}
# Positions are measured from the scanner, and overlapping crops vote.
preprocessing: {grid_size: 0.06, features: [xyz], centre: none, crop_points: 45056}
training:
  steps: 318800  # 100 epochs of 19,130 scans
  crops: 6
  crop_points: 45056
  optimizer: adamw  # with no weight decay, that is Adam
  weight_decay: 0
  learning_rate: 0.01
  schedule: exponential
  class_weights: inverse
  density_weight: 0
  lovasz: 0
  averaging: 0
