"""A saved reference: one safetensors file of a model's predictions and their text."""
