# LAF-Net with its authors' schedule, on the errors of the matcher sgm.
version: 1
network: {name: laf-net}
data: {sources: {kitti2012: 1}}
training: {steps: 10000, crops: 4, crop: [256, 128], optimizer: adam, learning_rate: 0.003,
  drops: {0.5: 0.1}}
variants:
  kitti2015:
    - "data.sources={kitti2015: 1}"
  middlebury:
    - "data.sources={middlebury: 1}"
  sceneflow:
    - "data.sources={sceneflow: 1}"
  own:
    - "data.sources={pairs: 1}"
  bundled:  # narrow enough for a CPU; DIR holds kitti2012 and middlebury
    - "network={name: laf-net, width: 16, relative: true}"
    - "data.sources={kitti2012: 4, middlebury: 1}"
    - data.matchers=[sgm, slanted-plane, sgm, sgm-fast, sgm]
    - data.most_held=4
    - data.licence=CC BY-NC-SA 3.0 (non-commercial)
    - "augmentation={flip: true, colour: 0.3, drop_colour: 1}"
    - "training={steps: 3000, crops: 6, crop: [96, 64], learning_rate: 0.008, weight_decay: 0.03}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
    - training.validations=3
