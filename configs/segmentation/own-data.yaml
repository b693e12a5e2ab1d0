# A directory of your own labelled files. Classes, features and the grid size are inferred from the data,
# and every fifth file is held out.
version: 1
data:
  sources: {folder: 1}
  ignore: []  # codes that are neither trained on nor scored; outside LAS, 0 is a class unless it is listed
architecture: {widths: [16, 32, 64, 96], encoding: relative, stem_width: 32, dropout: 0.2}
augmentation:
  rotate: true
  flip: true
  scale: 0.15
  stretch: 0.08
  keep_heights: true  # classes may be defined by height
  tilt: 1
  hillside: 0.2  # otherwise sloping ground is classified as roof
  jitter: 0.02  # metres; lower it for scenes smaller than a room
  thin: 0.3
  intensity: 0.12
  drop_intensity: 0.25
  colour: 0.15
  drop_returns: 0.2
  mix: 0.6
# Raise the steps for a large data set.
training:
  steps: 3400
  crops: 6
  crop_points: 2560
  weight_decay: 0.3  # against overfitting to a few files
  density_weight: 0
