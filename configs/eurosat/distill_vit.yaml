# A ViT of 0.8M parameters learns from DINOv2-S at 64 px, on a CPU. `sslvit distill` builds on it.
#
#   sslvit pretrain --config eurosat/distill_vit data.train=DATA objective.teacher=MODEL

output_dir: runs/eurosat_distill_vit

data:
  train: data/eurosat/train
  workers: 1  # loading is a third of the work. On a GPU, set it to null.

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

objective:
  name: distill
  teacher: facebook/dinov2-small
  teacher_size: 112
  mask_ratio: 0.75
  crop_area: [0.8, 1.0]
  turns: true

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
  epochs: 10
  batch_size: 128
