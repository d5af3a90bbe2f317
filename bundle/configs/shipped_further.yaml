# The second run of the shipped weights, as an overlay on shipped.yaml. Its distractors and hard negatives reduce the
# first run's false positives, which are mostly the ends of vessels.
max_epochs: 15
seed: 1
rate_share: 0.25
sampler#graft#share: 0.85
sampler#graft#distractor_probability: 0.3
mined_share: 0.28
mining_interval: 5
loss#w_vessel: 0.7
