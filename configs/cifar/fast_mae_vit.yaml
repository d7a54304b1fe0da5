# MAE in a hurry: CrossMAE's decoder, growing views, Muon and a small batch.
# Measured on CIFAR-10 alone, in docs/how-it-works/speed.md.
#
#   sslvit pretrain --config cifar/fast_mae_vit data.train=DATA

output_dir: runs/cifar_fast_mae_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  width: 192
  depth: 6
  heads: 3
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: crossmae
  mask_ratio: 0.75
  predict_ratio: 0.375
  normalize_pixels: true
  decoder_width: 64
  decoder_depth: 3
  decoder_heads: 2
  crop_area: [0.5, 1.0]

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 128
  min_lr: 0.0
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]

train:
  epochs: 4
  batch_size: 128
  resolutions: [16, 24, 32]
  checkpoint_every: 400
