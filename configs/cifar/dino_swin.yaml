# DINO on a small Swin for 32 px images, sized for a CPU. Measured in docs/how-it-works/results.md.
#
#   sslvit pretrain --config cifar/dino_swin data.train=DATA

output_dir: runs/cifar_dino_swin

data:
  train: data/cifar10/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 32
  patch_size: 4
  width: 32
  depth: [1, 2, 1, 1]  # grids of 8, 4, 2 and 1
  heads: [1, 2, 4, 8]
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: dino
  prototypes: 512
  head_width: 256
  bottleneck: 64
  freeze_last_layer: 0.02
  teacher_temp: [0.04, 0.04]
  momentum: [0.97, 1.0]  # of the EMA teacher
  crop_area: [0.4, 1.0]
  local_crops: 0
  blur_prob: [0, 0, 0]
  solarize_prob: [0, 0, 0]

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 256
  head_lr_scale: 0.3
  min_lr: 1.0e-6
  warmup: 0.05
  weight_decay: 0.04
  betas: [0.9, 0.95]
  clip_norm: 3.0
  clip_over: tensor

train:
  epochs: 20
  batch_size: 256
  checkpoint_every: 400
