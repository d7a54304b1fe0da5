# Fine-tuning on masks, with a light decoder. `sslvit fit --masks` builds on it, and also chooses the
# zoom, the crop, the turns and the length for you.
#
#   sslvit finetune --config finetune/segment \
#       backbone.weights=MODEL data.train=DATA data.masks=DIR data.val=DATA

output_dir: runs/segment

data:
  train: data/train
  calibration_fraction: 0.0

backbone:
  name: vit_small_patch16_224

objective:
  name: segment

optim:
  # For the decoder, which it brings to a given score in fewer steps. The backbone gets AdamW.
  name: muon
  lr: 1.0e-4
  lr_batch_size: null
  head_lr_scale: 30.0
  warmup: 0.05
  layer_decay: 0.95
  weight_decay: 0.05
  betas: [0.9, 0.999]
  clip_norm: 1.0

train:
  steps: 2000
  batch_size: 8
  loss_batch_size: 32  # the most crops that BatchNorm and Dice pool, in a larger batch
  validate_every: 500
