# torchrun --nproc_per_node N -m monai.bundle run training --config_file "['B/configs/train.yaml','B/configs/multi_gpu_train.yaml']"
#
# Under torchrun, train.yaml itself shards the data and averages the gradients, so that a trained bundle's flattened
# config runs on any number of processes. This overlay has the further settings of a large run.

# Ranks wait for each other while the cache is built and while complete scans are validated.
rank_timeout_minutes: 720
