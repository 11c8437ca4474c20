# Our reading of TeleAI's positive-incentive noise, whose recipe is not public.
embedding_noise:
  - train.noise.embeddings=0.03,0.1,0.3
hidden_noise:
  - train.noise.hidden=0.03,0.1,0.3
