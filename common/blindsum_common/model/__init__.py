"""A model without torch: the manifest of its tensors, and its values as one flat vector."""
