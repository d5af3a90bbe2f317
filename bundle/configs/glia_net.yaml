# GLIA-Net, trained from scratch, as an overlay on train.yaml.
network_def: {_target_: mglia_monai.networks.GLIANet, in_channels: $len(@windows_hu)}
# Group normalization depends on the input size, so sliding windows (core + 2 * halo) match the training patches.
sampler#size: [64, 64, 64]
batch_size: 2
inferer#plan#core: 48
inferer#plan#halo: 8
inferer#plan#shrink: false
inferer#close_up: null
