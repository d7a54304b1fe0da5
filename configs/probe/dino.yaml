# DINO's linear probe for ViT-S: the class tokens of the last four blocks (Caron et al., 2021).
# Published: 77.0%. For ViT-B they use last_blocks: 1 with mean_patch: true. On a Swin it is EsViT's.
#
#   accelerate launch -m sslvit.finetune --config configs/probe/dino.yaml \
#       backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/probe_dino

data:
  train: data/train

backbone:
  name: vit_small_patch16_224
  crop_pct: 0.875

objective:
  name: linear
  last_blocks: 4
  mean_patch: false
  resampling: bilinear

optim:
  name: sgd
  lr: 1.0e-3  # base learning rate, per 256 images
  lr_batch_size: 256
  warmup: 0.0
  weight_decay: 0.0

train:
  epochs: 100
  batch_size: 1024
  micro_batch_size: 128
