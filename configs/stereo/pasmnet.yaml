# PASMnet with its authors' schedule. It reads no ground truth, unless network.supervised is true.
version: 1
network: {name: pasmnet}
data: {sources: {sceneflow: 1}}
training: {epochs: 10, crops: 14, optimizer: adam, learning_rate: 0.001, drops: {0.5: 0.1}}
variants:
  kitti2012:  # these three fine-tune: add start_from=MODEL
    - "data.sources={kitti2012: 1}"
    - training.epochs=80
    - training.learning_rate=0.0001
    - "training.drops={0.75: 0.1}"
    - network.smoothness=0.5
    - network.regularity=5
  kitti2015:
    - "data.sources={kitti2015: 1}"
    - training.epochs=80
    - training.learning_rate=0.0001
    - "training.drops={0.75: 0.1}"
    - network.smoothness=0.5
    - network.regularity=5
  middlebury:
    - "data.sources={middlebury: 1}"
    - training.epochs=80
    - training.learning_rate=0.0001
    - "training.drops={0.75: 0.1}"
    - network.smoothness=0.5
    - network.regularity=5
    - training.crop=[384, 256]
  own:  # from rectified pairs only
    - "data.sources={pairs: 1}"
    - "training={steps: 20000, crops: 4, drops: {0.75: 0.1}}"
  short:  # minutes on one core, to check that the loss falls
    - "data.sources={kitti2012: 1}"
    - data.hold_out=0
    - network.width=8
    - network.levels=96
    - "training={steps: 500, crops: 2, crop: [320, 96], learning_rate: 0.006}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
