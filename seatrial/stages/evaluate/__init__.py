"""Multiple-choice exams in C-Eval's format."""
