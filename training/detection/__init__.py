"""Training and scoring the nodule detector."""
