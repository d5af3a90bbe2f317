# HeadXNet, as an overlay on train.yaml.
network_def: {_target_: mglia_monai.networks.HeadXNet, in_channels: $len(@windows_hu)}
inferer#context: null
# Global pooling depends on the input size, so sliding windows (core + 2 * halo) match the training patches.
sampler#size: [64, 64, 64]
batch_size: 2
inferer#plan#core: 48
inferer#plan#halo: 8
inferer#plan#shrink: false
inferer#close_up: null
# Muon's orthogonalization of matrices this wide would cost more than the step itself.
optimizer: {_target_: torch.optim.AdamW, params: $@network.parameters(), lr: 0.001}
