"""What batches teach: the recipe and its pipeline, distillation and bit allocation."""
