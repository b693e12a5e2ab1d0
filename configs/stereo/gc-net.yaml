# GC-Net with its paper's schedule.
version: 1
network: {name: gc-net}
data: {sources: {sceneflow: 1}}
training: {steps: 150000, crops: 1, optimizer: rmsprop, learning_rate: 0.001}
variants:
  kitti2012:  # these four fine-tune: add start_from=MODEL
    - "data.sources={kitti2012: 1}"
    - training.steps=50000
  kitti2015:
    - "data.sources={kitti2015: 1}"
    - training.steps=50000
  middlebury:
    - "data.sources={middlebury: 1}"
    - training.steps=50000
    - training.crop=[384, 256]
  own:
    - "data.sources={pairs: 1}"
    - training.steps=50000
  short:  # minutes on one core, to check that the loss falls
    - "data.sources={kitti2012: 1}"
    - data.hold_out=0
    - network.width=8
    - network.levels=96
    - "training={steps: 400, crops: 2, crop: [256, 64], learning_rate: 0.006}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
