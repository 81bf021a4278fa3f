# Distil a model into a student that translates faster: a deep encoder, one decoder layer and greedy search.
#   transformer train student train.teacher=runs/first data.source_lang=en data.target_lang=de data.train=corpus.tsv
# Add source-language text with 'data.train=[corpus.tsv, {monolingual: news.en}]'. See docs/training.md.
output: runs/student

data:
  source_lang:    # required: source_lang, target_lang and train
  target_lang:
  train:

# There is no `model` section: the student's size is selected from the corpus, the budget and the hardware.

train:
  teacher: ""     # required: a run directory, a model directory or an OPUS-MT model name
  max_minutes: 60 # this excludes the time that the teacher translates

decode:
  beam: 1
