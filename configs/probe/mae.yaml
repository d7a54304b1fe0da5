# MAE's linear probe: BatchNorm and LARS on the class token (He et al., 2022).
# Published: 67.8% for their ViT-B.
#
#   accelerate launch -m sslvit.finetune --config configs/probe/mae.yaml \
#       backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/probe_mae

data:
  train: data/train

backbone:
  name: vit_base_patch16_224
  crop_pct: 0.875

objective:
  name: linear
  batch_norm: true

optim:
  name: lars
  lr: 0.1  # base learning rate, per 256 images
  lr_batch_size: 256
  warmup: 0.111  # 10 of 90 epochs
  weight_decay: 0.0

train:
  epochs: 90
  batch_size: 16384
  loss_batch_size: 512  # BatchNorm sees the images of one of their 32 GPUs
  micro_batch_size: 512
