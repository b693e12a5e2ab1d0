# iResNet with its paper's optimiser and length.
version: 1
network: {name: iresnet}
data: {sources: {sceneflow: 1}}
augmentation: {colour: 0.2, flip: true}
training: {steps: 650000, crops: 2, crop: [768, 384], optimizer: adam, learning_rate: 0.0001,
  weight_decay: 0.0004, drops: {0.31: 0.5, 0.54: 0.25, 0.77: 0.125}}
variants:
  kitti2012:  # these four fine-tune: add start_from=MODEL
    - "data.sources={kitti2012: 1}"
    - training.steps=150000
    - training.learning_rate=0.00004
    - "training.drops={0.53: 0.5, 0.87: 0.25}"
    - training.crop=[512, 256]
  kitti2015:
    - "data.sources={kitti2015: 1}"
    - training.steps=150000
    - training.learning_rate=0.00004
    - "training.drops={0.53: 0.5, 0.87: 0.25}"
    - training.crop=[512, 256]
  middlebury:
    - "data.sources={middlebury: 1}"
    - training.steps=150000
    - training.learning_rate=0.00004
    - "training.drops={0.53: 0.5, 0.87: 0.25}"
    - training.crop=[384, 256]
  own:
    - "data.sources={pairs: 1}"
    - training.steps=150000
    - training.learning_rate=0.00004
    - "training.drops={0.53: 0.5, 0.87: 0.25}"
    - training.crop=[512, 256]
  short:  # minutes on one core, to check that the loss falls
    - "data.sources={kitti2012: 1}"
    - data.hold_out=0
    - network.width=8
    - network.iterations=1
    - "training={steps: 700, crops: 2, crop: [320, 128], learning_rate: 0.003}"
    - training.optimizer=muon
    - training.schedule=cosine
    - training.bfloat16=true
