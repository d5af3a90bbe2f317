# The published training configuration, as an overlay on train.yaml. The paper gives no settings, so these are GLIA-Net's.
# It is meant for a GPU and 250,000 steps, and learns little in a short run.
max_epochs: 250
steps_per_epoch: 1000
val_interval: 10
batch_size: 6
spacing_mm: 0.5
network_def: {_target_: mglia_monai.networks.MGLIANet, in_channels: $len(@windows_hu)}
inferer#plan#halo: 8
inferer#close_up: null
sampler:
  _target_: mglia_monai.transforms.RandPatch
  size: [96, 96, 96]
  spacing_mm: "@spacing_mm"
  shares: {lesion: 0.5, tissue: 0.5}
  jitter: 0.3
  mirror: true
  pyramid: {_target_: mglia_monai.transforms.PyramidWeights, rim: 3, core: 20}
mined_share: 0
mosaic_share: 0
augmentation: {_target_: Compose}
loss:
  _target_: mglia_monai.losses.CombinedLoss
  w_global: 0.1
  w_local: 1.0
  w_dice: 0.2
  w_cross: 0.8
  gamma_dice: 0.3
  gamma_cross: 0.3
  smooth: 1.0
optimizer: {_target_: torch.optim.Adam, params: $@network.parameters(), lr: 0.0002, weight_decay: 0.001}
lr_scheduler: {_target_: torch.optim.lr_scheduler.StepLR, optimizer: "@optimizer", step_size: 10000, gamma: 0.95}
