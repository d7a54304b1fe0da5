# DINO on a small ViT for 32 px images, sized for a CPU. Measured in docs/results.md.
#
#   sslvit pretrain --config cifar/dino_vit data.train=DATA

output_dir: runs/cifar_dino_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 8
  width: 192
  depth: 6
  heads: 3
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: dino
  prototypes: 1024
  head_width: 512
  bottleneck: 128
  freeze_last_layer: 0.125  # one epoch
  teacher_temp: [0.04, 0.04]
  momentum: [0.99, 1.0]  # of the EMA teacher
  crop_area: [0.4, 1.0]
  local_crops: 0
  blur_prob: [0, 0, 0]
  solarize_prob: [0, 0, 0]

optim:
  lr: 5.0e-4
  lr_batch_size: 128
  min_lr: 1.0e-6
  warmup: 0.1
  weight_decay: 0.04
  betas: [0.9, 0.999]
  clip_norm: 3.0
  clip_over: tensor

train:
  epochs: 8
  batch_size: 128
  checkpoint_every: 400
