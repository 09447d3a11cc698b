"""Running stock transformers models: tokens, batches, the forward pass and its back ends."""
