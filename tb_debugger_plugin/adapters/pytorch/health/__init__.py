"""What Health needs of a sampled step, besides its tensors."""
