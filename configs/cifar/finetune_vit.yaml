# Fine-tuning a small ViT on 32 px images, sized for a CPU. Without backbone.weights it trains
# the network of cifar/mae_vit and cifar/simmim_vit from scratch.
#
#   sslvit finetune --config cifar/finetune_vit backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/cifar_finetune_vit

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
  epochs: 5
  batch_size: 128
  checkpoint_every: 400
