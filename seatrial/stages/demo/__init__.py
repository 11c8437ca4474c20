"""A generated Chinese corpus about invented things, and an exam on what it teaches."""
