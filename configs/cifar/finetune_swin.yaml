# Fine-tuning a small Swin on 32 px images, sized for a CPU. Without backbone.weights it trains
# the network of cifar/dino_swin from scratch.
#
#   sslvit finetune --config cifar/finetune_swin backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/cifar_finetune_swin

data:
  train: data/cifar10/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 32
  patch_size: 4
  width: 32
  depth: [1, 2, 1, 1]
  heads: [1, 2, 4, 8]
  drop_path: 0.05

objective:
  name: classify
  crop_area: [0.7, 1.0]
  rand_augment: null  # in a run this short, strong augmentation costs more than it gives
  erase_prob: 0.0
  mixup: 0.0
  cutmix: 0.0
  label_smoothing: 0.1
  head_std: 0.02

optim:
  name: muon
  lr: 3.0e-3
  lr_batch_size: 128
  min_lr: 1.0e-6
  warmup: 0.1
  layer_decay: 0.8
  weight_decay: 0.05
  betas: [0.9, 0.99]
  clip_norm: 3.0

train:
  epochs: 10
  batch_size: 128
  checkpoint_every: 400
