# DINO on ViT-B/16: the recipe of the released weights (Caron et al., 2021), trained in fp32.
# Published: 76.1% k-NN, 78.2% linear probe.
#
#   accelerate launch -m sslvit.pretrain --config configs/dino_vit_b.yaml data.train=DATA

output_dir: runs/dino_vit_b

data:
  train: data/train

backbone:
  name: vit_base_patch16_224
  image_size: 224
  position_resize: offset
  drop_path: 0.1

objective:
  name: dino
  prototypes: 65536
  train_gain: false
  freeze_last_layer: 0.0075  # 3 epochs
  teacher_temp: [0.04, 0.07]
  temp_warmup: 0.125
  temp_stairs: 50  # the teacher's temperature changes once per epoch
  momentum: [0.996, 1.0]  # of the EMA teacher
  crop_area: [0.25, 1.0]
  local_crops: 10
  local_size: 96
  local_area: [0.05, 0.25]

optim:
  lr: 7.5e-4  # base learning rate, per 256 images: 3e-3 at this batch size
  lr_batch_size: 256
  min_lr: 2.0e-6
  warmup: 0.025  # 10 of 400 epochs
  weight_decay: 0.04
  final_weight_decay: 0.4
  betas: [0.9, 0.999]
  clip_norm: 0.3
  clip_over: tensor

train:
  epochs: 400
  batch_size: 1024
