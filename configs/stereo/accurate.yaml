# The bundled matcher `accurate`: its costs, then the selector on increasing crop sizes. DIR holds
# kitti2012 and middlebury.
#   pc3d train accurate:costs --data DIR -o costs
#   pc3d train accurate:first --data DIR -o first start_from=costs/last.safetensors
#   pc3d train accurate --data DIR -o second start_from=first/last.safetensors
#   pc3d train accurate:last --data DIR -o run start_from=second/last.safetensors
version: 1
network:
  name: selector
  frozen: true
  # Luo's network, narrow and dilated so that a CPU runs it quickly.
  widths: [24, 48, 48, 48, 48, 48, 48]
  dilations: [1, 1, 2, 3, 4, 2, 1]
  kernel: 3
  colour: false
  reach: 512
  targets: [0.7, 0.15]
data:
  sources: {kitti2012: 10, middlebury: 3, generated-stereo: 4}  # only the last has ground truth on glass
  splits: {generated-stereo: 2000-2159}
  most_held: 2
  licence: CC BY-NC-SA 3.0 (non-commercial)
augmentation:
  scale: [0.7, 1.3]
  flip: true
  rotate: 10
  slant: 0.03
  offset: 0.3
  colour: 0.5
  unlike: 0.15
  blur: 1.0
  noise: 0.025
training:
  steps: 12000
  crops: 2
  crop: [384, 128]
  optimizer: muon
  learning_rate: 0.005
  schedule: cosine
  weight_decay: 0.03
  averaging: 0.1
  validations: 4
  bfloat16: true
variants:
  own:  # fine-tune the bundled one
    - start_from=accurate
    - "data.sources={pairs: 1}"
    - data.most_held=4
    - training.steps=1500
    - training.crop=[384, 64]
    - training.learning_rate=0.002
    - training.bfloat16=false
  costs:
    - "network={name: luo, kernel: 3, colour: false, reach: 512, targets: [0.7, 0.15]}"
    - network.widths=[24, 48, 48, 48, 48, 48, 48]
    - network.dilations=[1, 1, 2, 3, 4, 2, 1]
    - &sources "data.sources={kitti2012: 10, middlebury: 5, generated-stereo: 1}"
    - augmentation.colour=0.35
    - training.learning_rate=0.006
    - augmentation.slant=0.1
    - augmentation.offset=0.5
    - augmentation.blur=1.1
    - training.steps=7200
    - training.crops=3
    - training.crop=[288, 48]
    - training.averaging=0.05
    - training.validations=6
  first:
    - *sources
    - augmentation.colour=0.35
    - training.learning_rate=0.006
    - training.steps=6000
    - training.crop=[384, 64]
  last:
    - "data.sources={kitti2012: 12, middlebury: 2, generated-stereo: 4}"
    - "data.splits={generated-stereo: 2200-2299}"
    - augmentation.scale=[0.8, 1.25]
    - augmentation.rotate=5
    - training.steps=2700
    - training.crop=[576, 192]
    - training.learning_rate=0.002
    - training.averaging=0.3
    - training.seed=1
