# PASSRnet with its authors' schedule, for a directory of pairs such as Flickr1024. It reads no ground truth.
version: 1
network: {name: passrnet}
data: {sources: {pairs: 1}}
augmentation: {flip: true}
training: {steps: 120000, crops: 32, crop: [360, 120], optimizer: adam, learning_rate: 0.0002,
  drops: {0.375: 0.5, 0.75: 0.25}}
variants:
  kitti2012:
    - "data.sources={kitti2012: 1}"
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
    - network.width=16
    - network.scale=2
    - network.residual=true
    - "training={steps: 500, crops: 4, crop: [192, 48], learning_rate: 0.003}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
