# The student of eurosat/distill_swin, trained from scratch without a teacher.

data:
  train: data/eurosat/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 64
  patch_size: 8
  width: 96
  depth: [2, 2]
  heads: [3, 6]
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop
  whitened_stem: true

objective:
  name: infonce
  crop_area: [0.2, 1.0]
  turns: true
  jitter: [0.1, 0.1, 0.0, 0.0]

optim:
  name: muon
  lr: 1.0e-2
  lr_batch_size: 128
  lr_scaling: sqrt
  stem_lr_scale: 0.1  # it starts whitened, which larger steps would undo
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 1.0

train:
  minutes: 20
  batch_size: 64
  loss_batch_size: 64  # images that the loss compares
