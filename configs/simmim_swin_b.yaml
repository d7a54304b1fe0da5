# SimMIM on Swin-B at 192 px: the authors' 800-epoch ImageNet recipe (Xie et al., 2022).
# Published: 84.0% fine-tuned at 224 px.
#
#   accelerate launch -m sslvit.pretrain --config configs/simmim_swin_b.yaml data.train=DATA

output_dir: runs/simmim_swin_b

data:
  train: data/train

backbone:
  name: swin_base_patch4_window7_224
  image_size: 192  # this gives a window size of 6
  position_resize: geometric

objective:
  name: simmim
  mask_ratio: 0.6
  mask_size: 32
  crop_area: [0.67, 1.0]

optim:
  lr: 1.0e-4  # base learning rate, per 512 images: 4e-4 at this batch size
  lr_batch_size: 512
  warmup: 0.0125  # 10 of 800 epochs
  warmup_from: 0.005
  lr_drops: [0.875]  # a constant learning rate, divided by 10 at epoch 700
  weight_decay: 0.05
  betas: [0.9, 0.999]
  clip_norm: 5.0

train:
  epochs: 800
  batch_size: 2048
