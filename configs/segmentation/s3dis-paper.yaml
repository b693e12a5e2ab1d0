# RandLA-Net on S3DIS as its authors trained it. Area 5 is left out; data.split=not-area-2 picks
# another fold. One difference: crops are centred on their mean, not on their seed point.
version: 1
data:
  sources: {s3dis: 1}
  hold_out: []
  kind: rooms
  licence: S3DIS's terms (non-commercial)
architecture: {widths: [16, 64, 128, 256, 512], ratios: [4, 4, 4, 4, 2], encoding: absolute}
preprocessing: {grid_size: 0.04, features: [xyz, rgb], centre: xyz, crop_points: 40960}
training:
  steps: 50000  # 100 epochs of 500
  crops: 6
  crop_points: 40960
  optimizer: adamw  # with no weight decay, that is Adam
  weight_decay: 0
  learning_rate: 0.01
  schedule: exponential
  class_weights: inverse
  density_weight: 0
  lovasz: 0
  averaging: 0
