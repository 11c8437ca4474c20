# The ladder with experts: the sweep chooses the width.
experts: 8
top_k: 2
