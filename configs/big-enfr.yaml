# The paper's big model on WMT14 English-French (sections 5 and 6.1). See docs/paper-recipes.md.
output: runs/big-enfr

data:
  source_lang: en
  target_lang: fr
  train: {hub: wmt/wmt14, subset: fr-en}
  valid: {hub: wmt/wmt14, subset: fr-en}    # newstest2013
  test: {hub: wmt/wmt14, subset: fr-en}     # newstest2014, all 3,003 lines
  vocab_size: 32000

model:
  encoder_layers: 6
  decoder_layers: 6
  d_model: 1024
  num_heads: 16
  d_ff: 4096
  dropout: 0.1
  pre_norm: false

train:
  max_steps: 300000
  batch_tokens: 25000       # global batch size, summed over all processes
  head_start: false
  copy_augmentation: 0
  optimizer: adam
  schedule: inverse_sqrt    # equation 3
  weight_decay: 0
  clip_norm: null
  save_every: 600           # the paper saved a checkpoint every ten minutes, at 1 s per step
  valid_every: 3000
  average_last: 20

decode:
  length_penalty: 0.6       # ((5 + length) / 6) ^ 0.6
  length_offset: 5
