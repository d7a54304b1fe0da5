# Swin-T learns from a frozen teacher at 224 px. The recipe is ours, and untuned at this size.
#
#   sslvit pretrain --config distill_swin_t data.train=DATA objective.teacher=MODEL

output_dir: runs/distill_swin_t

data:
  train: data/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 224
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop
  whitened_stem: true

objective:
  name: distill
  teacher: facebook/dinov2-base
  crop_area: [0.5, 1.0]

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 512
  lr_scaling: sqrt
  stem_lr_scale: 0.1  # it starts whitened, which larger steps would undo
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 1.0

train:
  epochs: 300
  batch_size: 512
