# MC-CNN fast with its paper's settings for KITTI. A batch has about 16,000 labelled pixels, not 128.
# So there are fewer steps, at ten times the learning rate. As in the paper, the last fifth uses a tenth of it.
version: 1
network: {name: mc-cnn-fast}
data: {sources: {kitti2012: 1}}
augmentation: {scale: [0.9, 1], rotate: 7, slant: 0.1, colour: 0.26, unlike: 0.1}
training: {steps: 25000, crops: 4, crop: [384, 32], optimizer: sgd, learning_rate: 0.02, drops: {0.79: 0.1}}
variants:
  kitti2015:
    - "data.sources={kitti2015: 1}"
  middlebury:
    - "data.sources={middlebury: 1}"
    - network.layers=5
    - network.slack=0.5
    - network.offsets=[1.5, 6]
  sceneflow:
    - "data.sources={sceneflow: 1}"
  own:
    - "data.sources={pairs: 1}"
  short:  # minutes on one core, to check that the loss falls
    - "data.sources={kitti2012: 1}"
    - data.hold_out=0
    - network.width=32
    - "training={steps: 600, crops: 3, crop: [288, 32], learning_rate: 0.006}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
