import torch
from ignite.engine import Engine

from mglia_monai.handlers.batch_norm import BatchNormVarianceHandler


def test_near_zero_running_variance_is_reset_to_layer_median():
    layer = torch.nn.BatchNorm3d(4)
    channel_scales = torch.tensor([0, 0.1, 2, 3]).view(4, 1, 1, 1)
    batch = torch.randn(2, 4, 6, 6, 6, generator=torch.Generator().manual_seed(0)) * channel_scales
    engine = Engine(lambda _, batch: layer(batch))
    BatchNormVarianceHandler(layer).attach(engine)
    engine.run([batch] * 200)
    variances = batch.var((0, 2, 3, 4))
    # The median of an even count is the lower of the two middle values.
    torch.testing.assert_close(layer.running_var, variances[[1, 1, 2, 3]], rtol=0.01, atol=0)
