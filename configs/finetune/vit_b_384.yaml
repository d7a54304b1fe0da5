# The MAE authors' ViT-B recipe (He et al., 2022) at 384 px, for which they published no result.
# The position embeddings are resized from the weights' own image size.
#
#   accelerate launch -m sslvit.finetune --config configs/finetune/vit_b_384.yaml \
#       backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/finetune_vit_b_384

data:
  train: data/train

backbone:
  name: vit_base_patch16_224
  image_size: 384
  pool: mean_norm  # to export to transformers, use mean or cls
  crop_pct: 1.0  # the authors evaluate without cropping above 224 px
  drop_path: 0.1

objective:
  name: classify
  rand_augment: rand-m9-mstd0.5-inc1
  erase_prob: 0.25
  mixup: 0.8
  cutmix: 1.0
  label_smoothing: 0.1
  head_std: 2.0e-5

optim:
  lr: 5.0e-4  # base learning rate, per 256 images: 2e-3 at this batch size
  lr_batch_size: 256
  min_lr: 1.0e-6
  warmup: 0.05  # 5 of 100 epochs
  layer_decay: 0.65
  weight_decay: 0.05
  betas: [0.9, 0.999]

train:
  epochs: 100
  batch_size: 1024
  loss_batch_size: 32  # Mixup pairs the images of one of their 32 GPUs
