# What `sslvit adapt` trains a ViT with. It fits the size, bank, turns, flips, batch and learning
# rate to your images and budget. The recipe is ours: see docs/guides/adapting.md. By hand:
#
#   sslvit pretrain --config adapt_neighbours data.train=DATA

output_dir: runs/adapt_neighbours

data:
  train: data/train

backbone:
  weights: facebook/dinov2-small
  image_size: 224
  trained_blocks: 4

objective:
  name: neighbours

optim:
  lr: 3.0e-4
  lr_batch_size: 32
  lr_scaling: sqrt
  warmup: 0.1
  weight_decay: 0.0  # decay would pull the weights away from their pretrained values
  betas: [0.9, 0.99]
  clip_norm: 1.0

train:
  steps: 128
  batch_size: 32
