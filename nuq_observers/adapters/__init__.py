"""torch.ao, FX, PT2E, transformers and DDP: each finds sites in its own kind of model."""
