"""When waiting prompts may join the sequences that are decoding.

A pass with any prompt in it allows no stride, may run outside the CUDA graphs, and takes as long as several decode
steps. Admitting each prompt as soon as there is room would make nearly every pass such a one. So prompts wait until the
work that their waiting has cost equals the work that such a pass costs those that are running, and then they all come
at once.
"""

_PASS_COST = 3  # the decode steps that such a pass loses


class BatchedAdmission:
    """Decides by counts alone, and never by the clock, so that all ranks of an engine agree."""

    def __init__(self, stride: int) -> None:
        """`stride` is the most steps for which one refusal holds."""
        self._stride = stride
        self._lost_tokens = 0  # that the waiting prompts would have sampled by now
        self._is_open = False  # a batch is coming in, which may take several passes

    def allows(self, running: int, ready: int) -> bool:
        """Tell whether the next pass may take prompts, of which `ready` are waiting and have room."""
        return self._is_open or self._lost_tokens + ready * self._stride >= _PASS_COST * running

    def note_pass(self, ready: int, admitted: int, steps: int) -> None:
        self._is_open = 0 < admitted < ready
        if admitted > 0 or ready == 0:
            self._lost_tokens = 0
        else:
            self._lost_tokens += ready * steps
