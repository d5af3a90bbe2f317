"""Protection against batch normalization channels with a near-zero running variance."""

from ignite.engine import Engine, Events
from torch import nn

_MIN_RELATIVE_VARIANCE = 1e-4  # As a fraction of the layer's median running variance.


class BatchNormVarianceHandler:
    """Resets each near-zero running variance to its layer's median, after every epoch and before validation.

    A channel that is almost never active has such a variance. If rare bone activates it, training normalizes by the
    batch's variance, but inference amplifies it several hundred times and segments large regions of the skull.

    Args:
        network: the unwrapped network.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._reset_variances)

    def _reset_variances(self) -> None:
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm3d) and (variance := layer.running_var) is not None:
                variance[variance < _MIN_RELATIVE_VARIANCE * variance.median()] = variance.median()
