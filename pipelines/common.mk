# The scales, and the three kinds of rule that every experiment is made of. See docs/papers.md.
SCALE ?= small
OUT ?= out/$(SCALE)

ifeq ($(SCALE),paper)
MODELNET40 ?= modelnet40
OUTLIERS := --keep-strays
RENDER := --size 224
TEACHER := --recipe paper
STUDENT := --recipe paper
PRETRAIN := --recipe paper
FROZEN_BACKBONE := --backbone vgg11_bn.tv_in1k --frozen
OBJECTS := 150000
OBJECT_COUNTS := 2000 10000 50000 300000
MIN_SIZE := 10000
MIN_SIZES := 1000 5000 50000
LABEL_COUNTS := 400 800 1200
DENSE := --points 2048
# Fine-tuning has the official DGCNN and its settings, so its baseline must too.
FROM_SCRATCH := --student-arg activation=leaky --student-arg pooling=max_mean --epochs 250 --batch-size 32 \
  --set weight_decay=1e-4
else ifeq ($(SCALE),small)
MODELNET40 ?= modelnet40_hdf5
POINTS := --points 256
SUBSET := --train-size 1200
RENDER := --size 112
TEACHER := --epochs 6
STUDENT := --epochs 10
FEW_LABELS := --epochs 30
PRETRAIN := --epochs 5
FROZEN_BACKBONE := --frozen
OBJECTS := 2000
OBJECT_COUNTS := 1000 5000
MIN_SIZE := 500
MIN_SIZES := 200 1000
LABEL_COUNTS := 400
else ifeq ($(SCALE),smoke)
$(foreach set,MODELNET40 SHAPENETPART SHAPENET SCANOBJECTNN SCANNET10,$(eval $(set) ?= demo))
POINTS := --points 64
SUBSET := --train-size 32
RENDER := --size 32
TEACHER := --backbone test_resnet --no-pretrained --epochs 1
STUDENT := --epochs 1
PRETRAIN := --epochs 2
# A frozen teacher needs published weights, and this scale downloads nothing.
FROZEN_BACKBONE := --task recon $(TEACHER) --seed 1
OBJECTS := 32
OBJECT_COUNTS := 16
MIN_SIZE := 16
MIN_SIZES := 28
LABEL_COUNTS := 16
else
$(error SCALE must be paper, small or smoke)
endif

IMPORT := $(OUTLIERS) $(SUBSET)

# These sets are behind terms of use. Left at its name, each says where to get it.
SHAPENETPART ?= shapenetpart
SHAPENET ?= shapenet
SCANOBJECTNN ?= scanobjectnn
SCANNET10 ?= scannet10
SCANOBJECTNN_FLAGS ?= $(if $(filter demo,$(SCANOBJECTNN)),,--variant main_split/objectdataset)

comma := ,
streams = $(patsubst %,$(OUT)/%.jsonl,$(1))
ifeq ($(V2G),$(BIN)/v2g)
READY := $(INSTALLED)
endif

# $(call source,NAME,COMMAND): always runs v2g, which rewrites the stream only if the files or settings have changed.
define source_rule
$(call streams,$(1)): FORCE | $(READY)
	@$(V2G) $(2) --out $$@ >/dev/null
endef
source = $(eval $(call source_rule,$(1),$(2)))

# $(call stage,NAME,INPUTS,COMMAND,AUXILIARY INPUTS)
define stage_rule
$(call streams,$(1)): $(call streams,$(2) $(4))
	$(V2G) $(3) $(call streams,$(2)) --out $$@ >/dev/null
endef
stage = $(eval $(call stage_rule,$(1),$(2),$(3),$(4)))

# $(call table,NAME,TITLE,ROWS), where a row is STREAM=PUBLISHED.
row_name = $(firstword $(subst =, ,$(1)))
row_flags = --row $(call row_name,$(1)) $(call streams,$(call row_name,$(1))) $(or $(word 2,$(subst =, ,$(1))),-)
define table_rule
TABLES += $(1)
.PHONY: $(1)
$(1): $(OUT)/$(1).md
	@cat $$<
$(OUT)/$(1).md: $(call streams,$(foreach row,$(3),$(call row_name,$(row))))
	@$(V2G) table --title "$(2) ($(SCALE) scale)" $(foreach row,$(3),$(call row_flags,$(row))) --out $$@ >/dev/null
endef
table = $(eval $(call table_rule,$(1),$(2),$(strip $(3))))

$(call source,modelnet40,import "$(MODELNET40)" $(POINTS) $(IMPORT))
$(call source,shapenet,import "$(SHAPENET)" $(POINTS) $(IMPORT))
$(call source,shapenetpart,import "$(SHAPENETPART)" $(POINTS) $(IMPORT))

include pipelines/mv-v2gd.mk
include pipelines/primitive3d.mk

.PHONY: papers FORCE
papers: $(TABLES)
