# A key and value head for each query head, against the shared ones of the baseline.
no_gqa: [model.gqa=false]
