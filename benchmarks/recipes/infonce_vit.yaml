# The student of eurosat/distill_vit, trained from scratch without a teacher.

data:
  train: data/eurosat/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 64
  patch_size: 8
  width: 128
  depth: 4
  heads: 4
  pool: mean
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop
  whitened_stem: true
  sincos_positions: true

objective:
  name: infonce
  temperature: 0.2
  mask_ratio: 0.75
  crop_area: [0.4, 1.0]
  turns: true
  jitter: [0.4, 0.4, 0.2, 0.05]

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 64
  lr_scaling: sqrt
  stem_lr_scale: 0.1  # it starts whitened, which larger steps would undo
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 1.0

train:
  minutes: 14
  batch_size: 64
  loss_batch_size: 64  # images that the loss compares
