"""Patches to libraries, each with its reason. Their tests are in test_compat.py, test_mamba.py and test_quant.py."""
