"""transformers: its quantizer, its folders, and text for its models."""
