"""The cost of whole audits, in forward passes of the model."""
