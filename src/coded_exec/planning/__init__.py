"""Times in, a fitted model and a plan out."""
