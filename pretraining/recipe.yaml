# The settings of `pretrained`. train.py adds the data.
from: none
heads:
  atypical: {classes: [normal, atypical]}
segmenter:
  steps: 6000
  batch_size: 48
  validation_share: 0.08
finetune:
  steps: 4500
  batch_size: 48
