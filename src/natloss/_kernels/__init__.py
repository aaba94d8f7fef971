"""Row kernels, one package per back end, behind `protocol.Backend`."""
