# CrossMAE on ViT-B/16: MAE's recipe with a cheaper decoder (Fu et al., 2024).
# Published, with objective.predict_ratio=0.75: 83.7% fine-tuned.
#
#   accelerate launch -m sslvit.pretrain --config configs/crossmae_vit_b.yaml data.train=DATA

output_dir: runs/crossmae_vit_b

data:
  train: data/train

backbone:
  name: vit_base_patch16_224
  image_size: 224

objective:
  name: crossmae
  mask_ratio: 0.75
  predict_ratio: 0.25  # of all patches: a third of the masked ones
  mix_layers: true
  normalize_pixels: true
  decoder_width: 512
  decoder_depth: 12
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
