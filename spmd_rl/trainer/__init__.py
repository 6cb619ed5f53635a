"""From a batch and a loss to updated weights. It knows no algorithm.
The files here are its arithmetic, in plain torch and NumPy; `megatron` holds the model and the optimizer."""
