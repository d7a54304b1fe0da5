# The recipe inside `sslvit demo`: MAE on 16 px sheets of digits.

backbone:
  name: vit_tiny_patch16_224
  image_size: 16
  patch_size: 4
  width: 64
  depth: 3
  heads: 4
  pool: mean
  crop_pct: 1.0

objective:
  name: mae
  mask_ratio: 0.5
  decoder_width: 48
  decoder_depth: 1
  decoder_heads: 2
  crop_area: [1.0, 1.0]
  flip: false  # digits must not be mirrored

optim:
  lr: 3.0e-3
  lr_batch_size: null
  warmup: 0.1

train:
  steps: 1000
  batch_size: 64
  precision: fp32  # a model this small gains nothing from mixed precision or compiling
  compile: false
