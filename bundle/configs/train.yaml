# python -m monai.bundle run training --config_file bundle/configs/train.yaml --dataset_dir D --output_dir O
# Any entry can be overridden in the same way, such as --max_epochs 20 or --loss#w_cross 20.

# ---- Run
dataset_dir: null # A dataset's directory or table. If null, the scans are simulated.
output_dir: null # By default, runs/<hash of the settings>.
finetune: null # A bundle to start from, or True for the shipped one.
validate_initial_weights: true # Whether fine-tuning keeps that bundle's weights unless validation beats them.
max_epochs: 70
steps_per_epoch: 100
batch_size: 12
val_interval: 20
val_fraction: 0.2
tune_threshold: true # Whether validation selects threshold and min_volume_mm3.
seed: 0
device: {_target_: mglia_monai.runtime.get_default_device}
num_workers: {_target_: mglia_monai.runtime.get_worker_count, device: "@device"}
rank_timeout_minutes: 30 # How long one rank of torchrun waits for another.
check_before_training: true # Whether a dry run of validation and of writing the bundle precedes the first step.

# ---- Data
fold: null # Cross-validation: the fold to hold out, from 0.
folds: 5
exclude: null # The names of cases to exclude.
label_values: null # The values that mean aneurysm, if labels have several.
trained_on: null # A short description of the data, which every result records.
data_terms: null # The data's license or terms, for docs/data_license.txt.
cache_dir: null # By default, the user's cache directory.
force: false # Whether to accept scans that fail the suitability check.
simulated_cases: 16
simulated_field_of_view_mm: [160, 192, 136]
simulated_distractors: null # Their names. By default, they are sampled for each scan.

# ---- Model. This section is copied to the trained bundle's inference.json.
spacing_mm: 0.625
windows_hu: [[0, 100], [100, 200], [200, 800]]
exhaustive: false
threshold: 0.5
min_volume_mm3: 1.0
network_def:
  _target_: mglia_monai.networks.MGLIANet
  in_channels: $len(@windows_hu)
  channels: [8, 24, 48, 96]
  blocks: [1, 2, 3, 3]
  gate_floor: 0.5
  out_channels: 3 # Aneurysm, artery and vein.
inferer:
  _target_: mglia_monai.inferers.GlobalToLocalInferer
  plan: {_target_: mglia_monai.inferers.WindowPlanner, spacing_mm: "@spacing_mm", core: 96, halo: 4, exhaustive: "@exhaustive"}
  context: {_target_: mglia_monai.inferers.DownsampledContext}
  intensity: {_target_: mglia_monai.transforms.CTAWindow, windows_hu: "@windows_hu"}
  close_up: {_target_: mglia_monai.inferers.CandidateRefinement, level: 2, floor: 0.15, mirrors: 4, zoom: 1.25, turn_degrees: 45}
postprocessing:
  _target_: Compose
  transforms:
    - _target_: mglia_monai.transforms.LesionMaskd
      keys: pred
      threshold: "@threshold"
      min_volume_mm3: "@min_volume_mm3"
      outline: 0.4

# ---- Sampling, loss and optimization
sampler:
  _target_: mglia_monai.transforms.RandPatch
  size: [32, 32, 32]
  spacing_mm: "@spacing_mm"
  shares: {lesion: 0.4, artery: 0.35, vessel: 0.19, bone: 0.05, tissue: 0.01}
  jitter: 0.22
  rotate_degrees: 180
  scale: 0.35
  stretch: 0.15
  mirror: true
  context_size: [40, 48, 32]
  crop_probability: 0.5
  pyramid: {_target_: mglia_monai.transforms.PyramidWeights, rim: 1, core: 3}
  graft: {_target_: mglia_monai.insertion.AneurysmInserter, share: 0.6}
mosaic_share: 0.8 # The fraction of steps whose patches are tiled into one volume.
mirrors: 1 # The number of flipped copies of each patch in a step, including the patch itself.
mined_share: 0.33 # The fraction of patches that are centered on hard negatives.
mined_places: 600 # The maximum number of hard negatives.
mining_interval: 10 # Epochs between mining complete scans.
augmentation:
  _target_: Compose
  transforms:
    - {_target_: mglia_monai.transforms.RandWarpd, prob: 0.5, displacement_voxels: 2.0}
    - {_target_: mglia_monai.transforms.RandContrastd, scale: 0.2, shift_hu: 15, noise_hu: 20}
loss:
  _target_: mglia_monai.losses.CombinedLoss
  w_global: 0.1
  w_dice: 1.0
  w_cross: 8.0
  w_peak: 0.5
  w_vessel: 0.4
  gamma_dice: 1
  gamma_cross: 1
  dice_form: linear
  level_weights: [1.0, 0.3, 0.4]
# Scales the learning rates. At the full rates, fine-tuning on a few scans causes catastrophic forgetting.
rate_share: $min(max(len(@train#dataset#data) / 100, 0.1), 1) if @run_directory.parent_bundle else 1
optimizer:
  _target_: mglia_monai.engines.MuonAdamW
  network: "@network"
  lr: $0.006 * @rate_share
  muon_lr: $0.02 * @rate_share
  max_norm: 1.0
lr_scheduler:
  _target_: monai.optimizers.WarmupCosineSchedule
  optimizer: "@optimizer"
  warmup_steps: 20
  warmup_multiplier: 0.1
  t_total: $@train#trainer#max_epochs * @steps_per_epoch

# ---- Component definitions
bundle_root: {_target_: mglia_monai.bundles.get_bundle_root}
run_directory:
  _target_: mglia_monai.engines.RunDirectory
  output_dir: "@output_dir"
  bundle_root: "@bundle_root"
  config: {_target_: mglia_monai.bundles.get_running_config}
is_rank_zero: {_target_: mglia_monai.runtime.is_rank_zero}
on_gpu: $torch.device(@device).type == 'cuda'
network: $@network_def.to(@device)
cache: {_target_: mglia_monai.data.ScanCache, cache_dir: "@cache_dir", force: "@force"}
split:
  _target_: mglia_monai.data.validate_split
  cache: "@cache"
  split:
    _target_: mglia_monai.data.split_dataset
    dataset:
      _target_: mglia_monai.simulation.resolve_dataset_directory
      dataset_dir: "@dataset_dir"
      cases: "@simulated_cases"
      field_of_view_mm: "@simulated_field_of_view_mm"
      distractors: "@simulated_distractors"
      seed: "@seed"
    val_fraction: "@val_fraction"
    fold: "@fold"
    folds: "@folds"
    exclude: "@exclude"
    label_values: "@label_values"
    output_directory: $@run_directory.path
summary_writer:
  _target_: torch.utils.tensorboard.SummaryWriter
  _disabled_: $not @is_rank_zero
  log_dir: $@run_directory.path / 'tensorboard'

train:
  preprocessing:
    _target_: Compose
    transforms:
      - {_target_: mglia_monai.transforms.RandPatchd, sampler: "@sampler"}
      - {_target_: mglia_monai.transforms.align_targets, augmentation: "@augmentation"}
      - {_target_: ToTensord, keys: image, track_meta: false}
  dataset:
    _target_: mglia_monai.data.PatchDataset
    data: $@split['train']
    cache: "@cache"
    transform: "@train#preprocessing"
    seed: "@seed"
    mined_share: "@mined_share"
  dataloader:
    _target_: torch.utils.data.DataLoader
    dataset: "@train#dataset"
    sampler: {_target_: mglia_monai.data.PatchIndexSampler, per_epoch: $@steps_per_epoch * @batch_size}
    batch_size: "@batch_size"
    num_workers: "@num_workers"
    multiprocessing_context: {_target_: mglia_monai.runtime.get_start_method, workers: "@train#dataloader#num_workers"}
    pin_memory: "@on_gpu"
  inferer: {_target_: SimpleInferer}
  handlers:
    - {_target_: mglia_monai.handlers.FiniteValueHandler}
    - {_target_: mglia_monai.handlers.BatchNormVarianceHandler, network: "@network"}
    - {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", epoch_level: false, print_lr: false}
    - {_target_: mglia_monai.handlers.PeriodicValidationHandler, validator: "@validate#evaluator", interval: "@val_interval"}
    - _target_: mglia_monai.handlers.FalsePositiveMiner
      dataset: "@train#dataset"
      network: "@network"
      inferer: "@inferer"
      interval: "@mining_interval"
      max_count: "@mined_places"
    - {_target_: mglia_monai.handlers.ProgressHandler, _disabled_: $not @is_rank_zero, validator: "@validate#evaluator"}
    - _target_: TensorBoardStatsHandler
      _disabled_: $not @is_rank_zero
      summary_writer: "@summary_writer"
      tag_name: train_loss
      output_transform: "$lambda output: output['loss'].item()"
    - _target_: mglia_monai.handlers.DryRunHandler
      _disabled_: $not @check_before_training
      run: "@run_directory"
      validator: "@validate#evaluator"
      dataset: {_target_: mglia_monai.data.ScanDataset, data: "$@train#dataset#data[:1]", cache: "@cache"}
      metrics: ["@validate#key_metric", "@validate#additional_metrics"]
    - _target_: mglia_monai.handlers.BundleWriter
      run: "@run_directory"
      network: "@network"
      dataset: "@train#dataset"
      validator: "@validate#evaluator"
      trained_on: "@trained_on"
      terms: "@data_terms"
      validate_initial_weights: "@validate_initial_weights"
    - _target_: mglia_monai.handlers.CheckpointHandler
      run: "@run_directory"
      dataset: "@train#dataset"
      validator: "@validate#evaluator"
      components: {network: "@network", optimizer: "@optimizer", lr_scheduler: "@lr_scheduler"}
  trainer:
    _target_: mglia_monai.engines.CUDAGraphTrainer
    max_epochs: "@max_epochs"
    device: "@device"
    train_data_loader: "@train#dataloader"
    network:
      _target_: mglia_monai.runtime.wrap_ddp
      network: {_target_: mglia_monai.networks.TrainingWrapper, network: "@network", mosaic_probability: "@mosaic_share"}
    optimizer: "@optimizer"
    loss_function: "@loss"
    inferer: "@train#inferer"
    prepare_batch:
      _target_: mglia_monai.engines.prepare_patch_batch
      _mode_: callable
      intensity: {_target_: mglia_monai.transforms.CTAWindow, windows_hu: "@windows_hu"}
      flip_count: "@mirrors"
    non_blocking: "@on_gpu"
    train_handlers: "@train#handlers"
    amp: "@on_gpu"
    decollate: false
    optim_set_to_none: true

validate:
  dataset: {_target_: mglia_monai.data.ScanDataset, data: "$@split['validate']", cache: "@cache"}
  dataloader: {_target_: mglia_monai.data.create_validation_loader, dataset: "@validate#dataset"}
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  handlers:
    - _target_: TensorBoardStatsHandler
      _disabled_: $not @is_rank_zero
      summary_writer: "@summary_writer"
      iteration_log: false
    - {_target_: mglia_monai.handlers.OverlayImageHandler, _disabled_: $not @is_rank_zero, summary_writer: "@summary_writer"}
  key_metric:
    val_score: {_target_: mglia_monai.handlers.DetectionMetric, tune: "@tune_threshold"}
  additional_metrics: null
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate#dataloader"
    network: "@network"
    inferer: "@validate#inferer"
    postprocessing: "@validate#postprocessing"
    prepare_batch: {_target_: mglia_monai.engines.prepare_scan_batch, _mode_: callable}
    key_val_metric: "@validate#key_metric"
    additional_metrics: "@validate#additional_metrics"
    metric_cmp_fn: {_target_: operator.ge, _mode_: callable}
    val_handlers: "@validate#handlers"
    decollate: false

initialize:
  - {_target_: mglia_monai.bundles.prepare_workflow}
  - {_target_: mglia_monai.bundles.check_invocation}
  - {_target_: mglia_monai.bundles.adapt_config}
  - {_target_: mglia_monai.runtime.limit_threads}
  - {_target_: mglia_monai.runtime.configure_allocator}
  - {_target_: mglia_monai.runtime.init_distributed, timeout_minutes: "@rank_timeout_minutes"}
  - {_target_: monai.utils.set_determinism, seed: "@seed"}
run:
  - "@run_directory" # First, so that a conflicting directory is rejected before any scan is read.
  - $@train#trainer.run()
  - $@is_rank_zero and @summary_writer.close()
training: "@run"
