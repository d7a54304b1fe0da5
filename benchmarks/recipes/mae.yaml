# The plain 32 px MAE that is compared with other people's code, under the same settings.

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  width: 192
  depth: 6
  heads: 3
  crop_pct: 1.0  # score the whole image

objective:
  name: mae
  mask_ratio: 0.75
  normalize_pixels: true
  decoder_width: 128
  decoder_depth: 2
  decoder_heads: 4
  crop_area: [0.2, 1.0]

optim:
  lr: 1.5e-3
  lr_batch_size: 256
  min_lr: 0.0
  warmup: 0.1
  weight_decay: 0.05
  betas: [0.9, 0.95]

train:
  epochs: 10
  batch_size: 256
  checkpoint_every: 200
