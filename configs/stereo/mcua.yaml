# MCUA with its paper's schedule, but at PSMNet's learning rate: the stated 0.01 is doubtful.
# For an ablation, set network.pattern to dense, dla, uchi, chi or denpool.
version: 1
network: {name: mcua}
data: {sources: {sceneflow: 1}}
training: {epochs: 70, crops: 8, optimizer: adam, learning_rate: 0.001}
variants:
  kitti2012:  # these four fine-tune: add start_from=MODEL
    - "data.sources={kitti2012: 1}"
    - training.epochs=1000
    - "training.drops={0.6: 0.1}"
  kitti2015:
    - "data.sources={kitti2015: 1}"
    - training.epochs=1000
    - "training.drops={0.6: 0.1}"
  middlebury:
    - "data.sources={middlebury: 1}"
    - training.epochs=1000
    - "training.drops={0.6: 0.1}"
    - training.crop=[384, 256]
  own:
    - "data.sources={pairs: 1}"
    - training.epochs=1000
    - "training.drops={0.6: 0.1}"
  short:  # minutes on one core, to check that the loss falls
    - "data.sources={kitti2012: 1}"
    - data.hold_out=0
    - network.width=8
    - network.levels=96
    - network.blocks=[1, 2, 1, 1]
    - "training={steps: 500, crops: 2, crop: [256, 64], learning_rate: 0.006}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
