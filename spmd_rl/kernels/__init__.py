"""Functions of plain tensors that make a GPU fast: kernels in Triton, and torch code that is compiled there.
A CPU can only interpret the former, which their tests do."""
