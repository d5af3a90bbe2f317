"""Detection of a diverged training run."""

from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer

from mglia_monai.bundles.weights import list_non_finite_tensors
from mglia_monai.runtime import distributed

_ADVICE = "The last checkpoint is preserved. Train with a lower `rate_share`."


class FiniteValueHandler:
    """Stops a run whose loss or weights are not finite, and synchronizes the ranks' buffers after each epoch.

    It must precede the handlers that validate and save. It raises `SystemExit`, which MONAI does not wrap.
    """

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._check_loss)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._check_weights)

    def _check_loss(self, engine: SupervisedTrainer) -> None:
        if not (loss := engine.state.output["loss"]).isfinite():
            raise SystemExit(f"error: the loss is {loss.item()} at step {engine.state.iteration}. {_ADVICE}")

    def _check_weights(self, engine: SupervisedTrainer) -> None:
        distributed.broadcast_buffers(engine.network)
        if names := list_non_finite_tensors(engine.network.state_dict()):
            raise SystemExit(f"error: {names[0]} is not finite after step {engine.state.iteration}. {_ADVICE}")
