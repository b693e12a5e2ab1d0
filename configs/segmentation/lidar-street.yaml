# The bundled lidar-street model, for a subset of about a hundred SemanticKITTI scans. Such a subset has
# few locations, so training starts on generated scans. For the whole data set, use semantickitti.
#   pc3d train lidar-street:generated --data DIR -o first --cache cache
#   pc3d train lidar-street --data DIR -o second --cache cache start_from=first/last.safetensors
#   pc3d train lidar-street:last --data DIR -o run --cache cache start_from=second/last.safetensors
# MEAN, the average of the last two models (tools/data/bundle_model.py --mean-with), labels more locations:
#   python -m tools.data.label_kitti2012 --data DIR --models MEAN
#   torchrun --nproc-per-node 2 -m pc3d train lidar-street:more-places --data DIR -o more \
#       --cache cache start_from=MEAN
version: 1
data:
  sources:
    semantickitti: 5
    semantickitti-maps: 2  # ten scans merged by their poses, so that the model also segments maps
    generated-scans: 4
    generated-maps: 1
  splits: {generated-scans: 2000-2399, generated-maps: 3000-3059}
  # To tune settings, hold out ["03/*", "05/*", "07/*"].
  hold_out: []
  kind: street scans from a car
  licence: CC BY-NC-SA 4.0 (non-commercial)
architecture:
  widths: [16, 32, 64, 96, 128]  # the fifth stage's receptive field spans the street
  ratios: [4, 4, 4, 4, 4]
  encoding: relative
  stem_width: 32
  dropout: 0
  decoder_pooling: true
preprocessing:
  grid_size: 0.12
  features: [height, shape, wide-shape, intensity, roughness]
  intensity_mean: 0.3
augmentation:
  rotate: true
  flip: true
  scale: 0.15
  stretch: 0.05
  tilt: 1.5
  jitter: 0.015
  thin: 0.12
  intensity: 0.12
  drop_intensity: 0.2  # so that the model works without intensity
  mix: 0.35
  paste: 1
  paste_classes:
    [car, bicycle, motorcycle, truck, other-vehicle, person, bicyclist, trunk, pole, traffic-sign]
training: {steps: 8000, crops: 2, crop_points: 16384, learning_rate: 0.006, averaging: 0.3}
variants:
  generated:
    - "data.sources={generated-scans: 4, generated-maps: 1}"
    - augmentation.scale=0.1
    - augmentation.jitter=0.01
    - augmentation.thin=0.1
    - augmentation.mix=0.15
    - augmentation.paste=0
    - "training={steps: 10000, crops: 2, crop_points: 16384, weight_decay: 0.03}"
  last:
    - "data.sources={semantickitti: 6, semantickitti-maps: 4, generated-scans: 3, generated-maps: 1}"
    - augmentation.paste=2
    - training.steps=3600
    - training.learning_rate=0.004
    - training.seed=1
  more-places:
    - start_from=lidar-street
    - data.sources.generated-scans=7
    - data.sources.model-labelled-laser=5
    - "data.splits={generated-scans: 12000-12899, generated-maps: 21000-21059}"
    - augmentation.drop_intensity=0.17  # the model-labelled clouds have none
    - training.steps=12300
    - training.crops=3
    - training.crop_points=24576
    - training.lovasz=0.4  # in small batches, a higher weight over-predicts rare classes
    - training.seed=3
