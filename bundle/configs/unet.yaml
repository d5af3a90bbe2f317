# A 3D U-Net, as an overlay on train.yaml.
network_def: {_target_: mglia_monai.networks.UNet3D, in_channels: $len(@windows_hu)}
inferer#context: null
