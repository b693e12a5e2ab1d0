# Luo et al.'s network of 37 x 37 pixels, with its paper's schedule. A batch has whole crops.
version: 1
network: {name: luo}
data: {sources: {kitti2012: 1}}
training: {steps: 40000, crops: 2, crop: [384, 64], optimizer: adagrad, learning_rate: 0.01,
  drops: {0.6: 0.2, 0.8: 0.04}}
variants:
  kitti2015:
    - "data.sources={kitti2015: 1}"
  middlebury:
    - "data.sources={middlebury: 1}"
  sceneflow:
    - "data.sources={sceneflow: 1}"
  own:
    - "data.sources={pairs: 1}"
  short:  # minutes on one core, to check that the loss falls
    - "data.sources={kitti2012: 1}"
    - data.hold_out=0
    - network.widths=[16, 16, 32, 32, 32]
    - "training={steps: 500, crops: 2, crop: [288, 48], learning_rate: 0.006}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
