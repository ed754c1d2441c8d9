"""Training on arrays, with no knowledge of Darts or sktime."""
