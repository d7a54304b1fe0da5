# DINO on Swin-T: EsViT's 300-epoch ImageNet recipe (Li et al., 2022).
# Published: 74.2% k-NN, 77.0% linear probe; with objective.region_loss=true, 75.7% and 78.0%.
#
#   accelerate launch -m sslvit.pretrain --config configs/dino_swin_t.yaml data.train=DATA

output_dir: runs/dino_swin_t

data:
  train: data/train

backbone:
  name: swin_tiny_patch4_window7_224
  image_size: 224
  drop_path: 0.1

objective:
  name: dino
  region_loss: false
  prototypes: 65536
  train_gain: true
  freeze_last_layer: 0.00333  # 1 epoch
  teacher_temp: [0.04, 0.07]
  temp_warmup: 0.1
  temp_stairs: 30  # the teacher's temperature changes once per epoch
  momentum: [0.996, 1.0]  # EMA teacher; for a batch of 256 the authors suggest 0.9995
  crop_area: [0.4, 1.0]
  local_crops: 8
  local_size: 96
  local_area: [0.05, 0.4]

optim:
  lr: 5.0e-4  # base learning rate, per 256 images: 1e-3 at this batch size
  lr_batch_size: 256
  min_lr: 1.0e-6
  warmup: 0.0333  # 10 of 300 epochs
  weight_decay: 0.04
  final_weight_decay: 0.4
  betas: [0.9, 0.999]
  clip_norm: 3.0
  clip_over: tensor

train:
  epochs: 300
  batch_size: 512
