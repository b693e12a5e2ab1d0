# The bundled stereo-street model. --data names a directory with kitti2015 (with the semantic
# images and calib_cam_to_cam) and semantickitti (with the odometry colour images). The bundled
# weights are of the variant all-places, which also needs kitti2012:
#   python -m tools.data.label_kitti2012 --data DIR
#   pc3d train stereo-street:all-places --data DIR -o run
version: 1
data:
  sources:
    kitti2015-semantics: 5
    semantickitti-stereo-extended: 4
    generated-pairs: 2  # the real frames have few towns
  # To tune settings, hold out ["00000[23]", "00001[0-2]", "00002[01]"] and sequences 03, 05, 07 and 10.
  hold_out: []
  kind: street scenes from a car's stereo camera
  licence: CC BY-NC-SA 4.0 (non-commercial)
architecture:
  widths: [16, 32, 64, 128]
  encoding: relative
  stem_width: 32
  dropout: 0
  decoder_pooling: true
preprocessing: {grid_size: 0.16, features: [height, shape, wide-shape, colour, texture]}
augmentation:
  rotate: true
  flip: true
  scale: 0.15
  stretch: 0.05
  tilt: 5  # cameras are seldom level
  jitter: 0.01
  thin: 0.1
  colour: 0.25
  drop_colour: 0.2  # so that grey cameras work
  mix: 0.3
  paste: 1
  paste_classes: [vehicle, person, pole, traffic-sign]
training: {steps: 9000, crops: 4, crop_points: 7168, lovasz: 0.4, averaging: 0.25}
variants:
  all-places:
    - data.sources.model-labelled-stereo=6
    - "data.splits={generated-pairs: 1000-1159}"
    - augmentation.drop_colour=0.1  # the model-labelled clouds are grey
    - training.steps=12000
  more-places:  # fine-tunes the bundled model
    - start_from=stereo-street
    - data.sources.model-labelled-stereo=6
    - augmentation.drop_colour=0.1
    - training.steps=4500
    - training.learning_rate=0.005
    - training.seed=1
