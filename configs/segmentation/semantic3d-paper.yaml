# RandLA-Net on Semantic3D as its authors trained it. Two differences: crops are centred on their
# mean, and augmentation moves the points themselves, not only the xyz features.
version: 1
data:
  sources: {semantic3d: 1}
  hold_out: []
  kind: scans from a tripod
  licence: CC BY-NC-SA 3.0 (non-commercial)
architecture: {widths: [16, 64, 128, 256, 512], ratios: [4, 4, 4, 4, 2], encoding: absolute}
preprocessing: {grid_size: 0.06, features: [xyz, rgb], centre: xy, crop_points: 65536}
augmentation: {rotate: true, flip: true, stretch: 0.2, jitter: 0.002}
training:
  steps: 50000  # 100 epochs of 500
  crops: 4
  crop_points: 65536
  optimizer: adamw  # with no weight decay, that is Adam
  weight_decay: 0
  learning_rate: 0.01
  schedule: exponential
  class_weights: inverse
  density_weight: 0
  lovasz: 0
  averaging: 0
