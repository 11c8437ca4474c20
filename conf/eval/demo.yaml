# Recall of the demo corpus's facts. Examples would not fit the demo model's context.
name: demo
shots: 0
