# MAE on ViT-L/16: the authors' 800-epoch ImageNet recipe (He et al., 2022).
# Published: 85.5% fine-tuned.
#
#   accelerate launch -m sslvit.pretrain --config configs/mae_vit_l.yaml data.train=DATA

output_dir: runs/mae_vit_l

data:
  train: data/train

backbone:
  name: vit_large_patch16_224
  image_size: 224

objective:
  name: mae
  mask_ratio: 0.75
  normalize_pixels: true
  decoder_width: 512
  decoder_depth: 8
  decoder_heads: 16
  crop_area: [0.2, 1.0]

optim:
  lr: 1.5e-4  # base learning rate, per 256 images: 2.4e-3 at this batch size
  lr_batch_size: 256
  min_lr: 0.0
  warmup: 0.05  # 40 of 800 epochs
  weight_decay: 0.05
  betas: [0.9, 0.95]

train:
  epochs: 800
  batch_size: 4096
