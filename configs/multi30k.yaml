# English-German image captions (Elliott et al. 2016): trains a usable model in five minutes on a laptop.
# For local files: data.train=DIR/train data.valid=DIR/val data.test=DIR/test2016
output: runs/multi30k

data:
  source_lang: en
  target_lang: de
  train: {hub: bentrevett/multi30k}
  valid: {hub: bentrevett/multi30k}
  test: {hub: bentrevett/multi30k}    # test2016

model:
  encoder_layers: 3
  decoder_layers: 2
  d_model: 128
  num_heads: 4
  d_ff: 384
  dropout: 0.1

train:
  max_minutes: 5
  batch_tokens: 1500
  weight_decay: 0.2
  vocabulary_share: 0.2
