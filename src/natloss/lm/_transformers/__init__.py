"""Models and tokenizers of the transformers library."""
