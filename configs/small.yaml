# A baseline for CPU training on your own corpus of 20,000 to 500,000 sentence pairs.
#   transformer train small data.source_lang=en data.target_lang=fr data.train=corpus.tsv train.max_minutes=30
output: runs/small

data:
  source_lang:    # required: source_lang, target_lang and train
  target_lang:
  train:
  vocab_size: 6000

model:
  encoder_layers: 3
  decoder_layers: 2
  d_model: 128
  num_heads: 4
  d_ff: 512

train:
  max_minutes: 30
  batch_tokens: 1500
