# Train on your own corpus. Model size and regularization are selected from the corpus, training budget and hardware.
#   transformer train auto data.source_lang=en data.target_lang=fr data.train=corpus.tsv train.max_minutes=30
output: runs/auto

data:
  source_lang:    # required: source_lang, target_lang and train
  target_lang:
  train:

train:
  max_minutes: 30
