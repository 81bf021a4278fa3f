# IWSLT14 German-English on one GPU, tokenized and lowercased as fairseq's prepare-iwslt14.sh writes it:
#   transformer train iwslt14 data.train=DIR/train data.valid=DIR/valid data.test=DIR/test
# The shape is that of the published results, which also use R-Drop and bidirectional training.
output: runs/iwslt14

data:
  source_lang: de
  target_lang: en
  train:
  vocab_size: 10000

model:
  encoder_layers: 6
  decoder_layers: 6
  d_model: 512
  num_heads: 4
  d_ff: 1024
  dropout: 0.3

train:
  max_minutes: 15
  batch_tokens: 16000
  weight_decay: 0.2
  consistency: 1.5
  both_directions: 0.4
  copy_augmentation: 0
  max_valid_pairs: 1500
  save_every: 4000
  valid_every: 4000

decode:
  beam: 5
  prune: null
  checks: false
  tokenize: none
