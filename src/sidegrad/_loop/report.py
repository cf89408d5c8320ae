"""What a backward pass tells the loop about one call."""

from typing import NamedTuple


class BackwardReport(NamedTuple):
    """The defaults describe a returned loss, which the user scales together with the task's."""

    layer: str = ""
    has_number: bool = True  # whether `local_scale` was more than a GradScaler
    has_scaler: bool = True  # whether it held a GradScaler that is enabled
    has_open_input: bool = False  # whether an input of the call requires grad
    leaking: str = ""  # a layer whose local gradient would go on through such an input
    stacked: str = ""  # a layer whose objective has taken its single run for two views
    is_awaited: bool = False  # whether the call was noted as one that needs a backward
