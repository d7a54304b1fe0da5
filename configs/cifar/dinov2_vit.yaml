# DINOv2 on a small ViT for 32 px images, sized for a CPU. Measured in docs/results.md.
#
#   sslvit pretrain --config cifar/dinov2_vit data.train=DATA

output_dir: runs/cifar_dinov2_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 8
  width: 128
  depth: 4
  heads: 4
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: dinov2
  prototypes: 512
  head_width: 256
  bottleneck: 64
  freeze_last_layer: 0.1
  teacher_temp: [0.04, 0.04]
  momentum: [0.97, 1.0]  # of the EMA teacher
  crop_area: [0.4, 1.0]
  local_crops: 0
  blur_prob: [0, 0, 0]
  solarize_prob: [0, 0, 0]
  targets: sinkhorn
  mask_shape: cells

optim:
  lr: 1.0e-3
  lr_batch_size: 128
  min_lr: 1.0e-6
  warmup: 0.1
  weight_decay: 0.04
  betas: [0.9, 0.95]
  clip_norm: 3.0
  clip_over: network

train:
  epochs: 1.535  # 600 steps on CIFAR-10
  batch_size: 128
  checkpoint_every: 400
