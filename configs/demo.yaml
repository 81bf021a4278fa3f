# Requires no download: the corpus is generated from a small synthetic English-German grammar.
# It demonstrates the commands. Its BLEU score does not predict quality on real text.
output: runs/demo

data:
  source_lang: en
  target_lang: de
  train: {demo: train}
  valid: {demo: valid}
  test: {demo: test}
  vocab_size: 640

model:
  encoder_layers: 2
  decoder_layers: 2
  d_model: 96
  num_heads: 4
  d_ff: 192
  dropout: 0

train:
  max_steps: 700
  batch_tokens: 1000
  valid_every: 250
