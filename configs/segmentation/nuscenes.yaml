# Our recipe for the 16 challenge classes of nuScenes-lidarseg. Its settings are adapted from
# semantickitti's. It has not been run on the full data.
version: 1
data:
  sources: {nuscenes: 1}
  hold_out: []  # ["*/scene-0061/*"] selects the best model on that scene
  kind: street scans from a car
  licence: CC BY-NC-SA 4.0 (non-commercial)
architecture:
  widths: [16, 64, 128, 256, 256]
  ratios: [4, 4, 4, 4, 2]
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
  paste_classes: [bicycle, motorcycle, pedestrian, traffic_cone, construction_vehicle]
training: {steps: 100000, crops: 16, crop_points: 16384, learning_rate: 0.005}
variants:
  short:  # a smaller network and schedule, for a CPU
    - "architecture={widths: [16, 32, 64, 96, 128], ratios: [4, 4, 4, 4, 2], encoding: relative, stem_width: 32, dropout: 0}"
    - "training={steps: 3000, crops: 2, crop_points: 8192}"
