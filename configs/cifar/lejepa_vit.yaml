# LeJEPA on a small ViT for 32 px images, sized for a CPU. Measured in docs/how-it-works/results.md.
#
#   sslvit pretrain --config cifar/lejepa_vit data.train=DATA

output_dir: runs/cifar_lejepa_vit

data:
  train: data/cifar10/train

backbone:
  name: vit_tiny_patch16_224
  image_size: 16  # half the side: in a short run, more steps count for more than detail
  patch_size: 4
  width: 128
  depth: 4
  heads: 4
  pool: mean
  crop_pct: 1.0  # evaluate on the whole image, without a centre crop
  whitened_stem: true
  sincos_positions: true

objective:
  name: lejepa
  sigreg_weight: 0.08
  directions: 64
  head_width: 256
  bottleneck: 32
  crop_area: [0.4, 1.0]
  local_crops: 0
  blur_prob: [0, 0, 0]
  solarize_prob: [0, 0, 0]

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
  epochs: 4
  batch_size: 64
  loss_batch_size: 64  # images that SIGReg and BatchNorm compare
  checkpoint_every: 400
