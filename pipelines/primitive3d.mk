# Li, Ding, Tong, Wu and Chee, "Primitive3D: 3D Object Dataset Synthesis from Randomly Assembled Primitives".
# NAME is a pretrained DGCNN, and NAME-on-SET the score of an SVM on its features.

$(call source,primitives,gen-primitives --count $(OBJECTS) $(POINTS))
$(call source,scanobjectnn,import "$(SCANOBJECTNN)" $(SCANOBJECTNN_FLAGS) $(POINTS) $(IMPORT))
$(call source,scannet10,import "$(SCANNET10)" $(POINTS) $(IMPORT))
$(call source,unaligned,import "$(MODELNET40)" --rotate any $(POINTS) $(IMPORT))

# $(call pretraining,NAME,SHAPES,FLAGS,AUXILIARY INPUTS)
define pretraining
$(call stage,$(1),$(2),pretrain $(PRETRAIN) --student dgcnn $(3),$(4))
$(foreach set,modelnet40 scanobjectnn scannet10 unaligned,$(call stage,$(1)-on-$(set),$(1),eval-svm --on $(call streams,$(set)),$(set)))
endef
pruning = $(call pretraining,$(1),$(2),--prune-to $(call streams,$(3)) $(or $(4),--min-size $(MIN_SIZE)),$(3))

$(foreach set,modelnet40 scanobjectnn scannet10 shapenet unaligned,\
  $(call pretraining,$(set)-uns,$(set),--tasks recon)\
  $(call pretraining,$(set)-sup,$(set),--tasks class)\
  $(call pretraining,$(set)-both,$(set),--tasks class$(comma)recon))
$(call pretraining,primitives-uns,primitives,--tasks recon)
$(call pretraining,primitives-sup,primitives,--tasks type$(comma)instance)
$(call pretraining,primitives-both,primitives)
$(call pretraining,primitives-chamfer,primitives,--tasks recon --chamfer plain)
$(call pretraining,primitives-type,primitives,--tasks type)
$(call pretraining,primitives-instance,primitives,--tasks instance)

transfer = $(join $(patsubst %,$(1)-%-on-$(2)=,uns sup both),$(3))
$(call table,p3d-table2,Primitive3D Table 2: SVM across data sets,\
  $(call transfer,scanobjectnn,modelnet40,85.3 85.2 84.6) $(call transfer,scannet10,modelnet40,86.3 85.3 85.6) \
  $(call transfer,shapenet,modelnet40,87.1 87.3 88.0) $(call transfer,primitives,modelnet40,86.1 88.9 89.4) \
  $(call transfer,modelnet40,scanobjectnn,68.9 70.1 72.5) $(call transfer,scannet10,scanobjectnn,70.7 68.5 70.2) \
  $(call transfer,shapenet,scanobjectnn,72.2 73.2 74.5) $(call transfer,primitives,scanobjectnn,70.8 76.7 78.5) \
  $(call transfer,modelnet40,scannet10,71.9 64.4 70.0) $(call transfer,scanobjectnn,scannet10,67.4 62.0 68.0) \
  $(call transfer,shapenet,scannet10,72.3 66.3 69.3) $(call transfer,primitives,scannet10,70.0 72.0 72.9))

# Table 4. SET-N has N labels, and SET-all all that the scale allows.
TUNE := distill $(STUDENT) --student dgcnn --method none
define fine_tuning
$(call stage,$(1)-scratch,$(1),$(TUNE) $(2) $(FROM_SCRATCH))
$(call pruning,$(1)-mmd-start,primitives,$(1))
$(call pruning,$(1)-random-start,primitives,$(1),--min-size $(MIN_SIZE) --prune-by random)
$(foreach by,mmd random,$(call stage,$(1)-$(by),$(1),$(TUNE) $(2) --init $(call streams,$(1)-$(by)-start),$(1)-$(by)-start))
$(call stage,$(1)-full,$(1),$(TUNE) $(2) --init $(call streams,primitives-both),primitives-both)
endef
labels = $(if $(filter all,$(1)),$(IMPORT),$(OUTLIERS) --train-size $(1))
$(foreach count,$(LABEL_COUNTS) all,\
  $(call source,modelnet40-$(count),import "$(MODELNET40)" $(POINTS) $(call labels,$(count)))\
  $(call source,scannet10-$(count),import "$(SCANNET10)" $(POINTS) $(call labels,$(count)))\
  $(foreach set,modelnet40 scannet10,$(eval $(call fine_tuning,$(set)-$(count),$(if $(filter all,$(count)),,$(FEW_LABELS))))))
modelnet40-400 := 73.2 76.2 78.0 77.1
modelnet40-800 := 79.4 80.0 82.1 82.0
modelnet40-1200 := 84.3 83.2 84.7 85.7
modelnet40-all := 92.0 91.4 92.0 92.1
scannet10-400 := 66.4 67.3 68.9 68.4
scannet10-800 := 69.9 67.8 70.9 71.8
scannet10-1200 := 71.8 69.9 72.6 73.1
scannet10-all := 77.7 76.9 77.9 78.1
tuned = $(foreach count,$(LABEL_COUNTS) all,$(join $(patsubst %,$(1)-$(count)-%=,scratch random mmd full),$($(1)-$(count))))
$(call table,p3d-table4,Primitive3D Table 4: fine-tuning on ModelNet40,$(call tuned,modelnet40))
$(call table,p3d-table4-scannet,Primitive3D Table 4: fine-tuning on ScanNet10,$(call tuned,scannet10))

$(call table,p3d-table5,Primitive3D Table 5: the pretraining tasks,\
  $(join $(patsubst %,primitives-%-on-modelnet40=,chamfer uns instance type sup both),85.6 86.1 87.1 88.5 88.9 89.4))

# Figures 4 and 5 are plots, so only the figures that the text gives are compared with ours.
LEAF_COUNTS := 1 2 4 6 8
$(foreach leaves,$(LEAF_COUNTS),\
  $(call source,leaves$(leaves)-objects,gen-primitives --count $(OBJECTS) --leaves $(leaves) $(POINTS))\
  $(call pretraining,leaves$(leaves),leaves$(leaves)-objects))
$(foreach count,$(OBJECT_COUNTS),\
  $(call source,count$(count)-objects,gen-primitives --count $(count) $(POINTS))\
  $(call pretraining,count$(count),count$(count)-objects)\
  $(call pruning,count$(count)-pruned,count$(count)-objects,modelnet40))
$(call table,p3d-figure4,Primitive3D Figure 4: leaves and objects,\
  $(LEAF_COUNTS:%=leaves%-on-modelnet40) $(OBJECT_COUNTS:%=count%-on-modelnet40) \
  $(OBJECT_COUNTS:%=count%-pruned-on-modelnet40) primitives-both-on-modelnet40=89.4)

KEEP_RATIOS := 0.5 0.7 0.9
$(foreach ratio,$(KEEP_RATIOS),$(call pruning,ratio$(ratio),primitives,modelnet40,--min-size $(MIN_SIZE) --keep-ratio $(ratio)))
$(foreach size,$(MIN_SIZES),$(call pruning,floor$(size),primitives,modelnet40,--min-size $(size)))
$(call table,p3d-figure5,Primitive3D Figure 5: how much to prune,\
  $(KEEP_RATIOS:%=ratio%-on-modelnet40) $(subst floor1000-on-modelnet40,floor1000-on-modelnet40=87,$(MIN_SIZES:%=floor%-on-modelnet40)) \
  primitives-both-on-modelnet40=89.4)

# The baseline has the pretrained model's trunk, untrained, so that only the weights differ.
$(call source,primitives-dense,gen-primitives --count $(OBJECTS) $(or $(POINTS),--points 2048))
$(call pretraining,dense-pretrained,primitives-dense)
$(call pretraining,dense-scratch,primitives-dense,--epochs 0)
$(foreach start,scratch pretrained,$(call stage,parts-$(start),shapenetpart,\
  $(TUNE) --task partseg --init $(call streams,dense-$(start)),dense-$(start)))
$(call table,p3d-partseg,Primitive3D Sec. 5.3: part segmentation,parts-scratch=85.0 parts-pretrained=85.3)

$(call table,p3d-unaligned,Primitive3D Sec. 5.3: unaligned classification,\
  modelnet40-sup-on-unaligned unaligned-sup-on-unaligned primitives-both-on-unaligned)
