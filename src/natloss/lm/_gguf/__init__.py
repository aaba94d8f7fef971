"""GGUF files, run by llama.cpp through the C interface of `llama-cpp-python`."""
