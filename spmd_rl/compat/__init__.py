"""Patches to libraries, one in each file, with its reason at the top.
They hold for the releases in `versions` alone, and `in_order` applies those that must precede an import."""
