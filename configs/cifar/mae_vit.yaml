# MAE on a small ViT for 32 px images, sized for a CPU. Measured in docs/how-it-works/results.md.
#
#   sslvit pretrain --config cifar/mae_vit data.train=DATA

output_dir: runs/cifar_mae_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  width: 128
  depth: 6
  heads: 8
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: mae
  mask_ratio: 0.75
  normalize_pixels: true
  decoder_width: 64
  decoder_depth: 2
  decoder_heads: 2
  crop_area: [0.5, 1.0]

optim:
  name: muon
  lr: 4.0e-3
  lr_batch_size: 256
  min_lr: 0.0
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]

train:
  epochs: 18
  batch_size: 256
  checkpoint_every: 200
