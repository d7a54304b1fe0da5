# InfoNCE on a small ViT for 32 px images, sized for a CPU. Measured in docs/how-it-works/results.md.
#
#   sslvit pretrain --config cifar/infonce_vit data.train=DATA

output_dir: runs/cifar_infonce_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  width: 192
  depth: 4
  heads: 6
  pool: mean
  crop_pct: 0.875  # evaluate on a centre crop, which enlarges as the training crops do
  whitened_stem: true
  sincos_positions: true

objective:
  name: infonce
  temperature: 0.2
  mask_ratio: 0.75  # a view costs a quarter, so a run takes four times the steps
  crop_area: [0.4, 1.0]
  jitter: [0.6, 0.6, 0.6, 0.15]
  grey_prob: 0.3

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 64
  lr_scaling: sqrt
  stem_lr_scale: 0.1  # it starts whitened, which larger steps would undo
  warmup: 0.05
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 3.0

train:
  epochs: 20
  batch_size: 128
  loss_batch_size: 128  # images that the loss compares
  checkpoint_every: 400
