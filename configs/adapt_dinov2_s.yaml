# Continues the public DINOv2 ViT-S/14 with its own objective. See docs/guides/adapting.md.
#
#   accelerate launch -m sslvit.pretrain --config configs/adapt_dinov2_s.yaml data.train=DATA

output_dir: runs/adapt_dinov2_s

data:
  train: data/train

backbone:
  weights: facebook/dinov2-small
  image_size: 224

objective:
  name: dinov2
  prototypes: 1024
  head_width: 1024
  train_gain: false
  freeze_last_layer: 0.0
  targets: sinkhorn  # balanced from the first step, unlike a running centre
  shared_head: false
  teacher_temp: [0.04, 0.04]
  momentum: [0.97, 0.995]  # of the EMA teacher
  mask_ratio: [0.1, 0.3]
  mask_shape: cells
  patch_weight: 0.25
  koleo_weight: 0.1
  crop_area: [0.5, 1.0]
  local_crops: 0
  grey_prob: 0.1
  blur_prob: [0, 0, 0]
  solarize_prob: [0, 0, 0]

optim:
  lr: 5.0e-5
  lr_batch_size: 32
  lr_scaling: sqrt
  warmup: 0.05
  freeze_backbone: 0.1
  head_lr_scale: 20
  layer_decay: 0.9
  weight_decay: 0.0  # decay would pull the weights away from their pretrained values
  betas: [0.9, 0.999]
  clip_norm: 3.0
  clip_over: network

train:
  steps: 1200  # whatever the number of images
  batch_size: 32
  loss_batch_size: 32  # images that KoLeo and Sinkhorn compare
  checkpoint_every: 200
