"""MONAI's supervised trainer, with a training step that is captured as a CUDA graph."""

from typing import Any

import torch
from monai.engines import IterationEvents, SupervisedTrainer
from monai.utils import CommonKeys
from torch import Tensor, nn

from mglia_monai.losses.adapter import LossAdapter
from mglia_monai.losses.combined import CombinedLoss
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.networks.mosaic import Mosaic
from mglia_monai.networks.protocols import TrainingOutputs
from mglia_monai.networks.training_wrapper import TrainingWrapper

_WARM_UP_STEP_COUNT = 2


class CUDAGraphTrainer(SupervisedTrainer):
    """A `SupervisedTrainer` that captures MGLIA-Net's forward and backward passes as a CUDA graph.

    The passes are about a thousand short kernels, which Python launches more slowly than the GPU runs them. The graph
    is used on one GPU with bfloat16. Every other setup uses MONAI's step: another network or loss may branch on tensor
    values, which a graph cannot. The arguments are those of `SupervisedTrainer`. A loss other than a
    `CombinedLoss` is called through `LossAdapter`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.loss_function, CombinedLoss):
            self.loss_function = LossAdapter(self.loss_function)
        self._captured_steps: dict[tuple[torch.Size, Mosaic], _CapturedStep] = {}
        self._is_using_graphs = self._is_capturable()

    def _is_capturable(self) -> bool:
        is_known_network = type(self.network) is TrainingWrapper and type(self.network.network) is MGLIANet
        is_known_loss = type(self.loss_function) is CombinedLoss
        is_gpu_step = self.amp and self.accumulation_steps == 1 and self.state.device.type == "cuda"
        return (
            is_known_network
            and is_known_loss
            and is_gpu_step
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )

    def _iteration(self, engine: SupervisedTrainer, batchdata: dict[str, Tensor]) -> dict:
        if not self._is_using_graphs:
            return super()._iteration(engine, batchdata)
        assert isinstance(self.network, TrainingWrapper)
        image, targets, (context, box), _ = self.prepare_batch(batchdata, self.state.device, self.non_blocking)
        inputs = [image, context, box, *targets]
        self.network.train()
        mosaic = self.network.sample_mosaic(len(image))
        with torch.cuda.device(image.device):
            if (key := (image.shape, mosaic)) not in self._captured_steps:
                self._captured_steps[key] = _CapturedStep(self.network, self.loss_function, inputs, mosaic)
            outputs, loss = self._captured_steps[key].replay(inputs)
        # Step before any handler synchronizes on the loss, so that these kernels are launched while the graph runs.
        self.optimizer.step()
        output = {CommonKeys.IMAGE: image, CommonKeys.LABEL: targets, CommonKeys.PRED: outputs, CommonKeys.LOSS: loss}
        self.state.output = output
        for stage in ("FORWARD", "LOSS", "BACKWARD", "MODEL"):
            self.fire_event(IterationEvents[f"{stage}_COMPLETED"])
        return output


class _CapturedStep:
    """The CUDA graph of both passes for one batch shape and one mosaic. Each replay overwrites the previous outputs."""

    def __init__(self, network: nn.Module, loss_function: Any, inputs: list[Tensor], mosaic: Mosaic) -> None:
        self.network = network
        self.loss_function = loss_function
        self.static_inputs = [tensor.clone() for tensor in inputs]
        self.mosaic = mosaic
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False):
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_STEP_COUNT):  # cuDNN cannot benchmark its algorithms during capture.
                    self._run_passes()
            # Thread-local, because the data loader's thread continues to pin memory.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.static_outputs = self._run_passes()
        self.static_gradients = {parameter: parameter.grad for parameter in network.parameters()}

    def replay(self, inputs: list[Tensor]) -> tuple[TrainingOutputs, Tensor]:
        """Run both passes on `inputs`, set the parameters' gradients, and return the network outputs and the loss."""
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        for parameter, gradient in self.static_gradients.items():
            parameter.grad = gradient
        return self.static_outputs

    def _run_passes(self) -> tuple[TrainingOutputs, Tensor]:
        image, context, box, *targets = self.static_inputs
        self.network.zero_grad(set_to_none=True)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            level_logits, patch_logits = self.network(image, context, box, self.mosaic)
            loss = self.loss_function((level_logits, patch_logits), targets)
        loss.backward()
        return ([logits.detach() for logits in level_logits], patch_logits.detach()), loss.detach()
