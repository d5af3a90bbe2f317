PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
LABEL_VENV ?= .venv-label
BIN := $(VENV)/bin
RUN ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
RUN := $(RUN)
DEVICE ?= cpu
WORK ?= runs/weights
# The commit whose shipped weights `make weights` fine-tunes.
BASE_COMMIT := 9f0654d

.PHONY: install install-label segment train weights test lint bench bench-gpu

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg
	@sh scripts/check_prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python scripts/install_torch.py torch==2.15.0
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

install-label: $(LABEL_VENV)/.installed

# MONAI Label fails on import with pydicom 3, so it has a separate environment. The old versions are installed last and
# without dependencies, which would require NumPy 1 and an old highdicom; neither has a build for this Python.
$(LABEL_VENV)/.installed: setup.cfg requirements-label.txt
	@sh scripts/check_prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(LABEL_VENV)
	$(LABEL_VENV)/bin/python scripts/install_torch.py torch==2.15.0 torchvision==0.29.2
	$(LABEL_VENV)/bin/python -m pip install -e . -r requirements-label.txt
	$(LABEL_VENV)/bin/python -m pip install --no-deps monailabel==0.8.5 pydicom-seg==0.4.1 pydicom==2.4.4 "pynetdicom<3"
	touch $@

# Segments SCAN with the shipped weights; without SCAN, a simulated scan.
segment: install
	$(if $(SCAN),,$(BIN)/mglia simulate -o $(RUN)/simulated --cases 1 --sizes 4 10)
	$(BIN)/mglia segment "$(or $(SCAN),$(RUN)/simulated/imagesTr)" -o $(RUN)/results

# Trains on easy simulated scans, then segments and scores one that training has not seen.
train: install
	$(BIN)/python -m monai.bundle run training --config_file bundle/configs/train.yaml --output_dir $(RUN) \
		--max_epochs 7 --steps_per_epoch 50 --simulated_cases 12 --simulated_distractors "[]"
	$(BIN)/mglia simulate -o $(RUN)/unseen --cases 1 --aneurysms 1 1 --sizes 4 10 --distractors none
	$(BIN)/mglia segment $(RUN)/unseen/imagesTr -o $(RUN)/results --bundle $(RUN)/bundle
	$(BIN)/mglia evaluate --pred $(RUN)/results --truth $(RUN)/unseen/labelsTr -o $(RUN)/scores

# Trains the shipped weights; the model card describes CTA and ANATOMY. An interrupted run resumes.
TRAIN_SHIPPED := $(BIN)/python -m monai.bundle run training --dataset_dir $(WORK)/training.json \
	--sampler\#graft\#sac_directory $(WORK)/anatomy/train/trees
weights: install
	test -d $(WORK)/anatomy || $(BIN)/python scripts/prepare_anatomy.py --cta $(CTA) --anatomy $(ANATOMY) -o $(WORK)/anatomy
	test -f $(WORK)/real/dataset.json || $(BIN)/python scripts/prepare_cta.py $(CTA) $(WORK)/real
	test -f $(WORK)/simulated/dataset.json || $(BIN)/mglia simulate -o $(WORK)/simulated --cases 56 --seed 1 \
		--aneurysms 2 12 --any-field --vessels --heads $(WORK)/anatomy/heads --trees $(WORK)/anatomy/train/trees
	$(BIN)/python scripts/write_training_list.py $(WORK)
	git archive --prefix=base/ $(BASE_COMMIT):bundle | tar -x -C $(WORK)
	$(BIN)/python scripts/add_vessel_outputs.py $(WORK)/base $(WORK)/initial
	$(TRAIN_SHIPPED) --finetune $(WORK)/initial --output_dir $(WORK)/run \
		--config_file "['bundle/configs/train.yaml','bundle/configs/shipped.yaml']"
	$(TRAIN_SHIPPED) --finetune $(WORK)/run --output_dir $(WORK)/run2 \
		--config_file "['bundle/configs/train.yaml','bundle/configs/shipped.yaml','bundle/configs/shipped_further.yaml']"

# Two workers, because many tests wait for subprocesses to start.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile

# nnU-Net's network needs none of its package's dependencies. DATA may name a dataset with test cases.
bench: install
	$(BIN)/python -m pip install --no-deps dynamic-network-architectures==0.4.4
	for name in segmenting training; do $(BIN)/python benchmarks/$$name.py --device $(DEVICE) || exit; done
	$(BIN)/python benchmarks/agreement.py $(DATA)
	for name in fused_kernels scaling dicom report glia_import; do $(BIN)/python benchmarks/$$name.py || exit; done

bench-gpu: install
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
