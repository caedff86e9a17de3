"""`tw dev`: a whole region on one machine, made of the same parts as in production."""
