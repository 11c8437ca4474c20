# Uniformly random tokens, for measuring speed alone.
source: random
