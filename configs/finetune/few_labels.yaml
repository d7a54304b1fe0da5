# Fine-tuning good weights on a few labels, or on some thousands. `sslvit fit` builds on it, and
# also chooses the image size and the turns for you.
# It keeps the weights' own image size and pooling, sees all of each image, and starts from a linear
# probe. With data.val, the probe stays the result unless fine-tuning beats it.
#
#   sslvit finetune --config finetune/few_labels \
#       backbone.weights=MODEL data.train=DATA data.val=DATA

output_dir: runs/few_labels

data:
  train: data/train

backbone:
  name: vit_small_patch16_224

objective:
  name: classify
  head: probe
  crop_area: [0.8, 1.0]
  mask_ratio: 0.5
  label_smoothing: 0.1
  # With so few steps, the papers' strong augmentations only cost accuracy.
  rand_augment: null
  erase_prob: 0.0
  mixup: 0.0
  cutmix: 0.0

optim:
  lr: 1.0e-4
  lr_batch_size: 32
  lr_scaling: sqrt
  warmup: 0.1
  layer_decay: 0.85
  weight_decay: 0.05
  betas: [0.9, 0.999]
  clip_norm: 1.0

train:
  epochs: 20
  batch_size: 32
