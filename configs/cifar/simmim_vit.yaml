# SimMIM on a small ViT for 32 px images, sized for a CPU. Measured in docs/how-it-works/results.md.
# It is made for fine-tuning: its frozen features are poor.
#
#   sslvit pretrain --config cifar/simmim_vit data.train=DATA

output_dir: runs/cifar_simmim_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  width: 128
  depth: 6
  heads: 8
  pool: mean
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop
  sincos_positions: true

objective:
  name: simmim
  mask_ratio: 0.6
  mask_size: 4
  norm_window: 7  # or it would spend itself on the colours of large areas
  crop_area: [0.3, 1.0]

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 64
  lr_scaling: sqrt
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 5.0

train:
  epochs: 4
  batch_size: 64
  resolutions: [16, 16, 24, 32]
  checkpoint_every: 400
