# The base model's size on WMT14 English-German, trained with Muon and a learning rate that decays linearly to zero.
# This schedule needs no checkpoint averaging, and scales to any training budget. See docs/paper-recipes.md.
output: runs/base-fast

data:
  source_lang: en
  target_lang: de
  train: {hub: wmt/wmt14, subset: de-en}
  valid: {hub: wmt/wmt14, subset: de-en}    # newstest2013
  test: {hub: wmt/wmt14, subset: de-en}     # newstest2014, all 3,003 lines
  vocab_size: 37000

model:
  encoder_layers: 6
  decoder_layers: 6
  d_model: 512
  num_heads: 8
  d_ff: 2048
  dropout: 0.1

train:
  max_steps: 30000
  batch_tokens: 25000       # global batch size, summed over all processes
  learning_rate: 0.002
  save_every: 1500
  valid_every: 3000
