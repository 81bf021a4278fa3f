# Multi30k, tokenized and lowercased as in published results. Pass the files from github.com/multi30k/dataset:
#   transformer train multi30k-hour data.train=DIR/train data.valid=DIR/val data.test=DIR/test2016
output: runs/multi30k-hour

data:
  source_lang: en
  target_lang: de
  train:
  vocab_size: 6000

model:
  encoder_layers: 4
  decoder_layers: 3
  d_model: 128
  num_heads: 4
  d_ff: 384
  dropout: 0.2

train:
  max_minutes: 58
  batch_tokens: 2000
  weight_decay: 0.2
  vocabulary_share: 0.25
  token_dropout: 0.1
  consistency: 1.5
  both_directions: 0.25
  valid_every: 2000

decode:
  beam: 5
  length_penalty: 1.4
  prune: null
  tokenize: none
