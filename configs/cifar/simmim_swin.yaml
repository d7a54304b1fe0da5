# SimMIM on a small Swin for 32 px images, sized for a CPU. Measured in docs/how-it-works/results.md.
# It is made for fine-tuning: its frozen features are poor.
#
#   sslvit pretrain --config cifar/simmim_swin data.train=DATA

output_dir: runs/cifar_simmim_swin

data:
  train: data/cifar10/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 32
  patch_size: 4
  width: 48
  depth: [2, 2]  # grids of 8 and 4. With more stages, one token would have to draw the picture.
  heads: [2, 4]
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: simmim
  mask_ratio: 0.6
  mask_size: 4
  norm_window: 7  # or it would spend itself on the colours of large areas
  crop_area: [0.5, 1.0]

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
  epochs: 3
  batch_size: 64
  checkpoint_every: 400
