# Fine-tuning a Swin-B from 192 to 224 px: the SimMIM authors' ImageNet recipe (Xie et al., 2022).
# Published: 84.0% from their 800-epoch weights. The window grows from 6 to 7.
#
#   accelerate launch -m sslvit.finetune --config configs/finetune/swin_b.yaml \
#       backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/finetune_swin_b

data:
  train: data/train

backbone:
  name: swin_base_patch4_window7_224
  image_size: 224
  position_resize: geometric
  crop_pct: 0.875
  drop_path: 0.1

objective:
  name: classify
  rand_augment: rand-m9-mstd0.5-inc1
  erase_prob: 0.25
  mixup: 0.8
  cutmix: 1.0
  label_smoothing: 0.1
  head_std: 0.02

optim:
  lr: 1.25e-3  # base learning rate, per 512 images: 5e-3 at this batch size
  lr_batch_size: 512
  min_lr: 1.0e-6
  warmup: 0.2  # 20 of 100 epochs
  warmup_from: 0.0002
  layer_decay: 0.8
  weight_decay: 0.05
  betas: [0.9, 0.999]
  clip_norm: 5.0

train:
  epochs: 100
  batch_size: 2048
  loss_batch_size: 128  # Mixup pairs the images of one of their 16 GPUs
