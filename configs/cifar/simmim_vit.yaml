# SimMIM on a small ViT for 32 px images, sized for a CPU. Measured in docs/results.md.
#
#   sslvit pretrain --config cifar/simmim_vit data.train=DATA

output_dir: runs/cifar_simmim_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 8
  width: 128
  depth: 4
  heads: 4
  layer_scale: 0.1
  pool: mean
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop

objective:
  name: simmim
  mask_ratio: 0.5
  mask_size: 8
  crop_area: [0.2, 1.0]

optim:
  lr: 1.0e-3
  lr_batch_size: 64
  warmup: 0.1
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 5.0

train:
  epochs: 3.071  # 2,400 steps on CIFAR-10
  batch_size: 64
  checkpoint_every: 400
