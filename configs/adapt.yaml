# What `sslvit adapt` trains where `adapt_neighbours` cannot serve: with new bands, on a stream, or
# on a backbone that is no ViT. The recipe is ours: see docs/guides/adapting.md. By hand:
#
#   sslvit pretrain --config adapt data.train=DATA

output_dir: runs/adapt_by_hand

data:
  train: data/train

backbone:
  weights: facebook/dinov2-small
  image_size: 224
  trained_blocks: 4

objective:
  name: infonce

optim:
  lr: 7.0e-5
  lr_batch_size: 32
  lr_scaling: sqrt
  warmup: 0.1
  weight_decay: 0.0  # decay would pull the weights away from their pretrained values
  betas: [0.9, 0.99]
  clip_norm: 1.0

train:
  steps: 128
  batch_size: 32
  loss_batch_size: 32  # images that the loss compares, whatever the batch
