# What cleaning saves: the corpus as it was read, against the cleaned one.
raw:
  - data.boilerplate=false
  - data.filters=[]
  - data.languages=null
  - data.classifier=null
  - data.deduplicate=false
