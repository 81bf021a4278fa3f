# Fine-tune a pretrained model on your own corpus. See docs/pretrained.md.
#   transformer train finetune train.init_from=Helsinki-NLP/opus-mt-en-de \
#       data.source_lang=en data.target_lang=de data.train=memory.tmx
output: runs/finetune

data:
  source_lang:    # required: source_lang, target_lang and train
  target_lang:
  train:

train:
  init_from: ""   # required: a run directory, a model directory or an OPUS-MT model name
  max_steps: 600
  batch_tokens: 1000
  optimizer: adam
  weight_decay: 0
  valid_every: 50
  save_every: 100
  patience: 3     # early stopping, because the model quickly overfits a small corpus
