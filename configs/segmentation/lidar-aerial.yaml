# The bundled lidar-aerial model: own-data's settings, with names and a licence.
# --data names a directory of IGN Lidar HD tiles.
version: 1
data:
  sources: {folder: 1}
  # To tune settings, hold out one of the four training tiles.
  hold_out: []
  ignore: [64]  # IGN's permanent structures, of which the tiles have under 200 points
  names:
    1: unclassified
    2: ground
    3: low vegetation
    4: medium vegetation
    5: high vegetation
    6: building
  kind: airborne scans of a French town
  licence: Etalab Open Licence 2.0 (credit IGN)
architecture: {widths: [16, 32, 64, 96], encoding: relative, stem_width: 32, dropout: 0.2}
augmentation:
  rotate: true
  flip: true
  scale: 0.15
  stretch: 0.08
  keep_heights: true  # the vegetation classes are defined by height
  tilt: 1
  hillside: 0.2  # otherwise sloping ground is classified as roof
  jitter: 0.02
  thin: 0.3  # most surveys are sparser than Lidar HD
  intensity: 0.12
  drop_intensity: 0.25  # every scanner has its own scale
  drop_returns: 0.2
  mix: 0.6
training:
  steps: 3400
  crops: 6
  crop_points: 2560
  weight_decay: 0.3  # against overfitting to a few files
  density_weight: 0
