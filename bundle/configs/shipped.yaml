# The training of the shipped weights, as an overlay on train.yaml. `make weights` prepares the scans and the initial
# weights, and runs it.
max_epochs: 40
val_fraction: 0
check_before_training: false
rate_share: 0.55
sampler#shares: {lesion: 0.4, artery: 0.36, vein: 0.02, vessel: 0.04, bone: 0.075, tissue: 0.005}
sampler#graft#share: 0.75
sampler#scale: 0.25
sampler#jitter: 0.25
mined_share: 0.25
mined_places: 1000
mining_interval: 8
augmentation:
  _target_: Compose
  transforms:
    - {_target_: mglia_monai.transforms.RandWarpd, prob: 0.4, displacement_voxels: 2.0}
    - _target_: mglia_monai.transforms.RandContrastd
      scale: 0.15
      shift_hu: 15
      noise_hu: 20
      enhancement_probability: 0.5
      enhancement_range: [0.75, 1.5]
      blur_probability: 0.08
      thick_slice_probability: 0.06
      sharpen_probability: 0.15
      correlated_noise_probability: 0.3
      clip_probability: 0.04
