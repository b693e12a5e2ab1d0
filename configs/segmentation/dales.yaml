# Our recipe for DALES. Its settings are adapted from lidar-aerial's, and are tested only on generated tiles.
version: 1
data:
  sources: {dales: 1}
  hold_out: []  # ["5145_*"] selects the best model on those tiles
  kind: airborne scans of a Canadian city
  licence: DALES's terms (non-commercial)
architecture:
  widths: [16, 64, 128, 256, 256]
  ratios: [4, 4, 4, 4, 2]
  encoding: relative
  stem_width: 32
  dropout: 0.2
# Returns are used where the release has them. Add intensity for DALES Objects.
preprocessing: {grid_size: 0.25, features: [height, terrain, shape, wide-shape, returns]}
augmentation:
  rotate: true
  flip: true
  scale: 0.1
  stretch: 0.05
  tilt: 1
  hillside: 0.2
  jitter: 0.02
  thin: 0.2
  drop_returns: 0.2
  mix: 0.3
training: {steps: 50000, crops: 8, crop_points: 32768, learning_rate: 0.005, density_weight: 0}
variants:
  short:  # a smaller network and schedule, for a CPU
    - "architecture={widths: [16, 32, 64, 96, 128], ratios: [4, 4, 4, 4, 2], encoding: relative, stem_width: 32, dropout: 0.2}"
    - "training={steps: 3000, crops: 2, crop_points: 8192, density_weight: 0}"
