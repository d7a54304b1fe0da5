# DINOv2 on ViT-L/16: the authors' short ImageNet-1k recipe (Oquab et al., 2024).
# Published: 81.6% k-NN, 82.9% linear probe.
#
#   accelerate launch -m sslvit.pretrain --config configs/dinov2_vit_l.yaml data.train=DATA

output_dir: runs/dinov2_vit_l

data:
  train: data/train

backbone:
  name: vit_large_patch16_224
  image_size: 224
  layer_scale: 1.0e-5
  registers: 0  # the later models have 4, with position_resize: antialias
  position_resize: offset
  drop_path: 0.3
  drop_path_rule: fixed_count

objective:
  name: dinov2
  prototypes: 65536
  shared_head: true
  targets: centring  # their larger runs use sinkhorn, and a separate head for the patches
  patch_weight: 1.0
  koleo_weight: 0.1
  mask_ratio: [0.1, 0.5]
  freeze_last_layer: 0.01
  teacher_temp: [0.04, 0.07]
  temp_warmup: 0.3
  momentum: [0.992, 1.0]  # of the EMA teacher
  crop_area: [0.32, 1.0]
  local_crops: 8
  local_size: 96
  local_area: [0.05, 0.32]
  blur_prob: [0.0, 0.9, 0.5]  # in effect; their code names DINO's 1.0, 0.1 and 0.5

optim:
  lr: 4.0e-3  # base learning rate, at 1,024 images: 5.7e-3 at this batch size
  lr_batch_size: 1024
  lr_scaling: sqrt
  min_lr: 1.0e-6
  warmup: 0.1
  layer_decay: 0.9
  stem_lr_scale: 0.2
  weight_decay: 0.04
  final_weight_decay: 0.4
  betas: [0.9, 0.999]
  clip_norm: 3.0
  clip_over: network

train:
  epochs: 200  # on ImageNet, their 125,000 steps
  batch_size: 2048
  loss_batch_size: 64  # KoLeo compares the images of one of their 32 GPUs
