"""Quantization. Nothing outside this package imports ModelOpt, and here `sites` and `scheme` do not."""
