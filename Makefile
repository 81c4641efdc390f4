# Everything is built in one profile and as one workspace: anything else compiles torch-sys's C++ again.
CARGO := cargo
WHOLE := --release --locked --workspace
BIN := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)/release
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/coord
PEERS := $(CACHE)/peers
PYTHON := $(PEERS)/bin/python
REFERENCES := $(CACHE)/references
FULL := $(CACHE)/full-size
SD15 := $(FULL)/sd15
FAMILIES ?= sd15 sd21 inpainting sdxl
WIDE := $(CACHE)/wide
FLOW_FAMILIES ?= z-image klein flux1 qwen-image krea2 anima
SPARSE_MODELS := z-image klein-9b flux1 qwen-image
PEER_SOURCES := $(sort $(wildcard tests/peers/*.py tests/peers/*.txt))
PHOTOS ?= docs/examples/demo/images
DEVICE ?= cpu
MINUTES ?= 30
SEED ?= 1
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ARCH := $(shell uname -m)
DIST := out/dist/coord-$(VERSION)-linux-$(ARCH)
RELEASE := out/release
# PyTorch's wheels need this glibc too.
GLIBC := 2.28
COMPILERS := $(CACHE)/release/compilers
RELEASE_GCC := $(COMPILERS)/bin/$(ARCH)-conda-linux-gnu
KIT := out/coord-gpu-kit
IMAGES ?= coordinator agent-cpu agent-cuda agent-rocm
REPOSITORY ?= coord
BASE ?= debian:bookworm-slim
LINTERS := $(CACHE)/linters
WINDOWS := $(CACHE)/windows
APT_INSTALL := apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends
OPERATIONS := $(CACHE)/operations
STAND_IN_TESTS ?= gpu:: stand_in::
ON_STAND_IN := COORD_TEST_DEVICE=nvidia:0 tests/stand-in/run
export PATH := $(PATH):$(CACHE)/servers/bin:$(OPERATIONS)/programs/bin
export COORD_TEST_BIN := $(BIN)
# etcd-client's build runs protoc. Where there is none, protox stands in, which cargo can install.
export PROTOC ?= $(or $(shell command -v protoc),$(CACHE)/tools/bin/protox)

.PHONY: job-reference build dist install images build-images release-tarball release-files release-images push-images check-tag publish-files linters check-windows test-windows mingw operations test-operations test-deploy demo test lint test-root test-peers test-captions test-full test-flow-learning test-flow-wide test-kohya test-presets test-gpu test-allocations test-two-vendors gpu-kit test-gpu-kit bench bench-memory bench-large bench-flow-memory bench-datasets bench-recovery bench-soak bench-scale bench-allreduce bench-lossy references libtorch compile peers servers

## Builds coord and its trainer, and installs the libtorch that this machine's cards need.
build: compile
	$(BIN)/coord setup > /dev/null

## A tarball that needs only `coord setup`.
dist: compile
	rm -rf $(DIST) && mkdir -p $(DIST)/bin $(DIST)/share/bash-completion/completions $(DIST)/share/zsh/site-functions $(DIST)/share/fish/vendor_completions.d
	for program in coord coord-trainer; do strip -o $(DIST)/bin/$$program $(BIN)/$$program; done
	$(if $(PATCHELF),$(PATCHELF) --remove-rpath $(DIST)/bin/*)
	$(BIN)/coord completions bash > $(DIST)/share/bash-completion/completions/coord
	$(BIN)/coord completions zsh > $(DIST)/share/zsh/site-functions/_coord
	$(BIN)/coord completions fish > $(DIST)/share/fish/vendor_completions.d/coord.fish
	tar c LICENSE README.md CONTRIBUTING.md docs deploy proto/coord/v1 tests/fixtures/shapes-sd | tar x -C $(DIST)
	tar czf $(DIST).tar.gz --owner=0 --group=0 -C $(dir $(DIST)) $(notdir $(DIST))

install: dist
	mkdir -p $(DESTDIR)$(PREFIX) && cp -r --remove-destination $(DIST)/bin $(DIST)/share $(DESTDIR)$(PREFIX)

images: dist
	$(MAKE) build-images CONTEXT=$(DIST)

build-images:
	for image in $(IMAGES); do docker build $(DOCKER_OPTIONS) --build-arg BASE=$(BASE) -f deploy/docker/$$image.Dockerfile \
		-t $(REPOSITORY)/$$image:$(VERSION) -t $(REPOSITORY)/$$image:latest $(CONTEXT) || exit; done

## The tarball for a release, compiled against an old glibc and libstdc++ so that it runs on older systems than this one.
## patchelf removes this machine's folders from the programs' library path.
release-tarball:
	@test -d $(COMPILERS) || micromamba create -q -y -p $(COMPILERS) -c conda-forge patchelf \
		$(foreach name,gxx_linux-%=10 sysroot_linux-%=$(GLIBC),$(subst %,$(ARCH:x86_%=%),$(name)))
	CC=$(RELEASE_GCC)-gcc CXX=$(RELEASE_GCC)-g++ RUSTFLAGS=-Clinker=$(RELEASE_GCC)-gcc \
		$(MAKE) dist CARGO_TARGET_DIR=$(CACHE)/release/target PATCHELF=$(COMPILERS)/bin/patchelf
	deploy/release/check-glibc.sh $(GLIBC) $(DIST)/bin/*
	mkdir -p $(RELEASE) && cp $(DIST).tar.gz $(RELEASE)

## Adds the chart, the install script and the checksums to the tarballs: make release-files RELEASE_URL=URL REPOSITORY=REGISTRY/coord
release-files:
	@test -n "$(RELEASE_URL)" || { echo "Say where the files will be: make release-files RELEASE_URL=URL" >&2; exit 2; }
	@command -v helm > /dev/null || micromamba create -q -y -p $(CACHE)/release/helm -c conda-forge kubernetes-helm
	PATH="$$PATH:$(CACHE)/release/helm/bin" deploy/release/pack.sh $(RELEASE) $(VERSION) '$(RELEASE_URL)' '$(REPOSITORY)'

## The images, from the release's tarball.
release-images:
	rm -rf out/image && mkdir -p out/image
	tar xf $(RELEASE)/$(notdir $(DIST)).tar.gz -C out/image --strip-components=1
	$(MAKE) build-images CONTEXT=out/image

push-images:
	for image in $(IMAGES); do for tag in $(VERSION) latest; do docker push $(REPOSITORY)/$$image:$$tag || exit; done; done

## Fails unless TAG names this version.
check-tag:
	@test "$(TAG)" = v$(VERSION) || { echo "The tag is $(TAG), and Cargo.toml's version needs v$(VERSION)." >&2; exit 2; }

## Makes a release on GitHub with its files. It needs `gh`, signed in.
publish-files:
	gh release create v$(VERSION) --verify-tag --generate-notes $(RELEASE)/*

demo: compile
	crates/demo/run.sh $(BIN) out/demo

## No card is needed: the GPU tests run on a stand-in. The CUDA build is installed to load its back end and NVRTC.
test: compile servers references
	$(BIN)/coord setup --build cu130 > /dev/null
	$(CARGO) test $(WHOLE) --no-fail-fast
	$(ON_STAND_IN) $(CARGO) test $(WHOLE) --no-fail-fast --test end_to_end --test numerics -- --ignored $(STAND_IN_TESTS)

## Fails each allocation of a job on the stand-in card in turn, where `make test` fails a sample of them.
test-allocations: compile peers
	COORD_TEST_STRIDE=1 $(ON_STAND_IN) $(CARGO) test $(WHOLE) --test end_to_end -- --ignored each_failed_allocation --nocapture

## A partition between network namespaces, and full disks. It needs root and iproute2.
test-root: compile
	$(CARGO) test $(WHOLE) --test end_to_end -- --ignored root::

## Rewrites the key tables of docs/job-toml.md from the types' doc comments.
job-reference: libtorch
	COORD_WRITE_REFERENCE=1 $(CARGO) test $(WHOLE) --lib the_reference_page

lint: libtorch peers linters
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(WHOLE) --all-targets -- -D warnings
	$(PYTHON) tests/layout/check_imports.py
	$(PEERS)/bin/ruff check
	$(PEERS)/bin/ruff format --check
	$(PEERS)/bin/mypy --cache-dir $(CACHE)/mypy
	$(LINTERS)/bin/actionlint -shellcheck $(LINTERS)/bin/shellcheck .github/workflows/*.yml
	$(LINTERS)/bin/shellcheck deploy/release/*.sh

## diffusers itself loads what coord trains, and a real validator reads the schema.
test-peers: compile peers
	$(PYTHON) tests/peers/check_loading.py $(BIN)/coord
	$(PYTHON) tests/peers/check_schema.py $(BIN)/coord

## `coord caption` with a real vision model behind llama.cpp's server. It downloads both.
test-captions: compile peers
	@test -d $(CACHE)/captions/programs || micromamba create -q -y -p $(CACHE)/captions/programs -c conda-forge 'llama.cpp=*=cpu*'
	$(PYTHON) tests/captions/check_real_model.py $(BIN)/coord $(CACHE)/captions

## A collector, promtool, TensorBoard, a generated client and Chromium, on a live cluster; the install script; autoscaling.
test-operations: compile operations
	$(OPERATIONS)/python/bin/pytest -q -p no:cacheprovider tests/operations --ignore tests/operations/test_deploying.py

## Clippy on every crate as it is compiled for Windows, without the trainer's C++. For mingw, that one lint misreads std's own macro.
check-windows: libtorch mingw
	tests/windows/cargo.sh $(WINDOWS) clippy --locked --workspace --features coord-trainer/type-check -- -D warnings \
		-A clippy::missing_const_for_thread_local

## coord.exe under Wine, beside the programs for Linux; the installer for Windows under PowerShell for Linux.
test-windows: compile operations mingw
	@command -v wine > /dev/null || { $(APT_INSTALL) wine wine64; }
	@test -d $(WINDOWS)/powershell || micromamba create -q -y -p $(WINDOWS)/powershell -c conda-forge powershell
	@test -d $(WINDOWS)/wheels || $(OPERATIONS)/python/bin/pip download -q --no-deps --only-binary :all: \
		--platform win_amd64 --python-version 3.12 --dest $(WINDOWS)/wheels torch==2.11.0
	tests/windows/cargo.sh $(WINDOWS) build --locked --package coord
	COORD_TEST_WINDOWS=$(WINDOWS) $(OPERATIONS)/python/bin/pytest -q -p no:cacheprovider tests/windows

mingw:
	@command -v x86_64-w64-mingw32-gcc > /dev/null || { $(APT_INSTALL) gcc-mingw-w64-x86-64-posix; }

## The tarball, the images, Compose and the chart. It needs root, Docker and debootstrap.
test-deploy: dist servers operations
	COORD_TEST_DIST=$(abspath $(DIST)) $(OPERATIONS)/python/bin/pytest -q -p no:cacheprovider tests/operations/test_deploying.py

## Parity at each family's published size: about half an hour on two cores, and 20 GiB of memory.
test-full: compile $(FAMILIES:%=$(FULL)/%.safetensors)
	COORD_TEST_FAMILIES="$(FAMILIES)" $(CARGO) test $(WHOLE) --test numerics -- --ignored everything_matches_at_full_size --nocapture

## A LoRA from two workers beside diffusers' own training, and on fp8 and NF4 weights, with a small model of each flow-matching family.
test-flow-learning: compile references
	$(PYTHON) tests/peers/check_flow_learning.py $(BIN)/coord $(REFERENCES) $(FLOW_FAMILIES)

## Parity of the flow-matching families at their published widths, with two blocks of each kind.
test-flow-wide: compile $(FLOW_FAMILIES:%=$(WIDE)/%.safetensors)
	COORD_TEST_FAMILIES="$(FLOW_FAMILIES)" $(CARGO) test $(WHOLE) --test numerics -- --ignored the_published_width --nocapture

## The names and shapes of a LoRA beside lists of kohya's own: make test-kohya KEYS=FOLDER
test-kohya: compile $(SD15)/model_index.json $(FULL)/sdxl/model_index.json
	COORD_TEST_KOHYA_KEYS=$(abspath $(KEYS)) $(CARGO) test $(WHOLE) --test numerics -- --ignored kohyas_own

## Imports, plans and runs the presets of kohya's GUI: make test-presets PRESETS=kohya_ss/presets
test-presets: compile references
	$(PYTHON) tests/peers/check_presets.py $(BIN)/coord $(REFERENCES) $(PRESETS)

## Everything that needs a card: make test-gpu DEVICE=nvidia:0
test-gpu: build references
	@test $(DEVICE) != cpu || { echo "Name a card: make test-gpu DEVICE=nvidia:0" >&2; exit 2; }
	$(CARGO) build $(WHOLE) --example fill-card
	COORD_TEST_DEVICE=$(DEVICE) COORD_TEST_DRIVER_PATH="$$LD_LIBRARY_PATH" $(CARGO) test $(WHOLE) --test end_to_end -- --ignored gpu:: --test-threads 1

## SD 1.5 at full size on an NVIDIA and an AMD stand-in card of 4 GiB each: make test-two-vendors [PHOTOS=DIR]
test-two-vendors: compile $(SD15)/model_index.json
	STAND_IN_MEMORY_MIB=4096 tests/stand-in/run $(PYTHON) tests/stand-in/check_two_vendors.py $(BIN)/coord $(SD15) $(PHOTOS)

## The GPU tests and benchmarks, for a machine that has a card and PyTorch but no compiler or network.
gpu-kit: compile peers
	$(CARGO) build $(WHOLE) --example bare-loop --example fill-card
	$(PYTHON) tests/gpu-kit/pack.py $(BIN) $(KIT).tar.xz

## The kit's first part, unpacked, on the stand-in card. Two cores need more time than a card does.
test-gpu-kit: gpu-kit
	rm -rf $(KIT) && tar xf $(KIT).tar.xz -C $(dir $(KIT))
	tests/stand-in/run $(PYTHON) $(KIT)/run 1 --patience 3 || { cat $(KIT)/summary.txt; exit 1; }

## Beside diffusers and DDP: make bench [ONLY="small full start equal unequal preparing z-image klein ..."] [DEVICE=nvidia:0]
bench: compile $(SD15)/model_index.json $(patsubst %,$(WIDE)/%/model_index.json,$(filter $(or $(ONLY),%),$(FLOW_FAMILIES)))
	$(CARGO) build $(WHOLE) --example bare-loop
	$(PYTHON) tests/benches/compare.py $(BIN)/coord $(SD15) $(PHOTOS) --wide $(WIDE) --device $(DEVICE) --only $(ONLY)

## Large models on small stand-in cards, and then SD 1.5 on a real device.
bench-memory: compile $(patsubst %,$(FULL)/%/model_index.json,sd15 sdxl $(SPARSE_MODELS))
	$(PYTHON) tests/benches/small_cards.py $(BIN)/coord $(FULL) $(PHOTOS)
	$(PYTHON) tests/benches/memory.py $(BIN)/coord $(SD15) $(PHOTOS) --device $(DEVICE)

bench-large: compile $(patsubst %,$(FULL)/%/model_index.json,sd15 sdxl klein-4b)
	$(PYTHON) tests/benches/memory.py $(BIN)/coord $(FULL) $(PHOTOS) --device $(DEVICE) --suite large

bench-flow-memory: compile $(FLOW_FAMILIES:%=$(WIDE)/%/model_index.json)
	$(PYTHON) tests/benches/memory.py $(BIN)/coord $(WIDE) $(PHOTOS) --device $(DEVICE) --suite flow

bench-datasets: compile peers
	$(PYTHON) tests/benches/dataset_growth.py $(BIN)/coord

bench-recovery: compile servers
	$(CARGO) test $(WHOLE) --bench cluster -- recovery

## It needs root.
bench-soak: compile servers
	$(CARGO) test $(WHOLE) --bench cluster -- soak $(MINUTES) $(SEED)

bench-scale: compile
	$(CARGO) test $(WHOLE) --bench cluster -- scale

## These two need root, iproute2 and iperf3.
bench-allreduce: compile peers
	$(CARGO) test $(WHOLE) --bench cluster -- allreduce
	$(CARGO) test $(WHOLE) --bench cluster -- overlap

bench-lossy: compile
	$(CARGO) test $(WHOLE) --bench cluster -- lossy
	for job in "4 600" "8 600" "8 1200"; do $(CARGO) test $(WHOLE) --bench cluster -- distant $$job || exit; done

## Small random models of every family, and the peers' values for them.
references: peers
	@cat $(PEER_SOURCES) | cmp -s - $(REFERENCES)/sources || { \
		rm -rf $(REFERENCES) && mkdir -p $(REFERENCES) && \
		$(PYTHON) tests/peers/write_flow_reference.py $(REFERENCES) && \
		$(PYTHON) tests/peers/write_flow_tokens.py $(REFERENCES) && export HF_HUB_OFFLINE=1 && \
		$(PYTHON) tests/peers/write_reference.py $(REFERENCES) && \
		$(PYTHON) tests/peers/write_quantized.py $(REFERENCES) && \
		$(PYTHON) tests/peers/write_courses.py $(REFERENCES)/courses.safetensors && \
		$(PYTHON) tests/peers/write_tokens.py tests/fixtures/shapes-sd $(REFERENCES)/tokens.json && \
		$(PYTHON) tests/peers/write_operations.py tests/fixtures/shapes-sd $(REFERENCES)/operations.json && \
		$(PYTHON) tests/peers/write_images.py $(REFERENCES)/images && \
		cat $(PEER_SOURCES) > $(REFERENCES)/sources; }

compile: libtorch
	$(CARGO) build $(WHOLE)

# `coord` needs no libtorch, so it is built first and fetches the one that the trainer compiles
# against. Recording the path for cargo lets plain cargo commands and editors work afterwards.
libtorch:
	@command -v c++ > /dev/null || { echo "A C++ compiler is needed: install g++ (or gcc-c++)." >&2; exit 2; }
	@command -v $(PROTOC) > /dev/null || \
		$(CARGO) install --debug --locked --root $(CACHE)/tools --features bin protox@0.10.0
	$(CARGO) build $(WHOLE) --bin coord
	@mkdir -p .cargo
	@path=$${COORD_LIBTORCH:-$$($(BIN)/coord setup --build cpu)} && \
		printf '[env]\nLIBTORCH = { value = "%s", force = true }\nPROTOC = "%s"\n' "$$path" $(PROTOC) > .cargo/config.toml

servers:
	@{ command -v etcd && command -v etcdctl && command -v minio; } > /dev/null || { \
		command -v micromamba > /dev/null || \
			{ echo "The tests need etcd, etcdctl and minio. Install them, or micromamba." >&2; exit 2; }; \
		micromamba create -q -y -p $(CACHE)/servers -c conda-forge etcd minio-server; }

# Only the copy of Qwen's vocabulary in dashscope is read, so its dependencies are left out.
peers:
	@cmp -s tests/peers/requirements.txt $(PEERS)/requirements.txt || { \
		python3 -m venv --clear $(PEERS) && $(PEERS)/bin/pip install -q -r tests/peers/requirements.txt && \
		$(PEERS)/bin/pip install -q --no-deps dashscope==2.0.2 && cp tests/peers/requirements.txt $(PEERS); }

linters:
	@test -d $(LINTERS) || micromamba create -q -y -p $(LINTERS) -c conda-forge actionlint shellcheck

operations:
	@test -d $(OPERATIONS)/programs || \
		micromamba create -q -y -p $(OPERATIONS)/programs -c conda-forge otel-tui kubernetes-server kubernetes-client kubernetes-helm
	@cmp -s tests/operations/requirements.txt $(OPERATIONS)/requirements.txt || { \
		python3 -m venv --clear $(OPERATIONS)/python && $(OPERATIONS)/python/bin/pip install -q -r tests/operations/requirements.txt && \
		cp tests/operations/requirements.txt $(OPERATIONS); }

.PRECIOUS: $(FULL)/%/model_index.json $(WIDE)/%/model_index.json
$(FULL)/%/model_index.json: | peers
	$(PYTHON) tests/peers/random_model.py $* $(@D)

$(SPARSE_MODELS:%=$(FULL)/%/model_index.json): $(FULL)/%/model_index.json: | $(patsubst %,$(WIDE)/%/model_index.json,z-image klein flux1 qwen-image)
	$(PYTHON) tests/benches/published_size.py $* $(WIDE) $(@D)

$(FULL)/klein-4b/model_index.json: | $(WIDE)/klein/model_index.json
	$(PYTHON) tests/benches/published_size.py klein-4b $(WIDE) $(@D) random

$(FULL)/%.safetensors: $(FULL)/%/model_index.json tests/peers/write_reference.py tests/peers/peer_job.py
	$(PYTHON) tests/peers/write_reference.py $(FULL) $*

$(WIDE)/%/model_index.json: | peers
	$(PYTHON) tests/peers/random_flow_model.py $* wide $(@D)

$(WIDE)/%.safetensors: $(WIDE)/%/model_index.json tests/peers/write_flow_reference.py tests/peers/flow_peer.py
	$(PYTHON) tests/peers/write_flow_reference.py $(WIDE) $*
