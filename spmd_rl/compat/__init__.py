"""Every patch to a library: one module for each fault, with its reason. `tests/test_compat.py` tests them."""
