# SimMIM on a small Swin for 32 px images, sized for a CPU. Measured in docs/results.md.
#
#   sslvit pretrain --config cifar/simmim_swin data.train=DATA

output_dir: runs/cifar_simmim_swin

data:
  train: data/cifar10/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 32
  patch_size: 4
  width: 32
  depth: [1, 2, 1, 1]  # grids of 8, 4, 2 and 1: the last token must hold the whole picture
  heads: [1, 2, 4, 8]
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: simmim
  mask_ratio: 0.5
  mask_size: 4
  crop_area: [0.5, 1.0]

optim:
  lr: 1.0e-3
  lr_batch_size: 128
  warmup: 0.1
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 5.0

train:
  epochs: 2
  batch_size: 128
  checkpoint_every: 400
