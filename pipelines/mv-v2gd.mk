# Zhang, Hou and Qian, "Multi-View Vision-to-Geometry Knowledge Transfer for 3D Point Cloud Shape Analysis".
# A student's stream is STUDENT-VARIANT; the paper's "Original" columns are compared with our baselines, STUDENT-none.

# $(call teacher_stages,NAME,SHAPES,RENDER FLAGS,TEACHER FLAGS): NAME is the descriptors, NAME-masks the masks.
define teacher_stages
$(call stage,$(1)-views,$(2),render $(RENDER) $(3))
$(call stage,$(1)-masks,$(1)-views,visibility)
$(call stage,$(1)-teacher,$(1)-masks,train-teacher $(4))
$(call stage,$(1),$(1)-teacher,extract-teacher-feats)
endef

$(call teacher_stages,meshes,modelnet40,,$(TEACHER))
$(call teacher_stages,views6,modelnet40,--views 6,$(TEACHER))
$(call teacher_stages,views4,modelnet40,--views 4,$(TEACHER))
$(call teacher_stages,points,modelnet40,--mode points --splat ball,$(TEACHER))
$(call teacher_stages,scratch,modelnet40,--mode points --splat ball,$(TEACHER) --no-pretrained)
$(call teacher_stages,parts,shapenetpart,--views 16,$(TEACHER) --task partseg)

define student_rules
$(call stage,$(1)-none,modelnet40,distill $(STUDENT) --student $(1) --method none)
$(foreach method,vafp logit feature,$(call stage,$(1)-$(method),meshes,distill $(STUDENT) --student $(1) --method $(method)))
$(foreach teacher,views6 views4 points scratch,$(call stage,$(1)-$(teacher),$(teacher),distill $(STUDENT) --student $(1)))
$(foreach weight,0.01 1.0,$(call stage,$(1)-weight$(weight),meshes,distill $(STUDENT) --student $(1) --task-weight $(weight)))
$(call stage,$(1)-random-view,meshes,distill $(STUDENT) --student $(1) --random-view)
$(call stage,$(1)-parts-none,shapenetpart,distill $(STUDENT) --student $(1) --task partseg --method none)
$(call stage,$(1)-parts-vafp,parts,distill $(STUDENT) --student $(1) --task partseg)
endef
$(foreach student,pointnet pointnet2 dgcnn curvenet,$(eval $(call student_rules,$(student))))

# Sec. 4.3: learn on ShapeNet without labels, then fit an SVM on ModelNet40.
$(call source,shapenet-dense,import "$(SHAPENET)" $(or $(POINTS),$(DENSE)) $(IMPORT))
$(call source,modelnet40-dense,import "$(MODELNET40)" $(or $(POINTS),$(DENSE)) $(IMPORT))
$(call teacher_stages,autoencoder,shapenet-dense,--views 16,$(TEACHER) --task recon)
$(call teacher_stages,frozen,shapenet-dense,--views 16,$(FROZEN_BACKBONE))
FOLDING := distill $(STUDENT) --student foldingnet --task recon
$(call stage,foldingnet-none-model,shapenet-dense,$(FOLDING) --method none)
$(foreach teacher,autoencoder frozen,$(call stage,foldingnet-$(teacher)-model,$(teacher),$(FOLDING)))
$(foreach run,none autoencoder frozen,\
  $(call stage,foldingnet-$(run),foldingnet-$(run)-model,eval-svm --on $(call streams,modelnet40-dense),modelnet40-dense))

$(call table,v2gd-table1,MV-V2GD Table 1: classification,\
  pointnet-none=89.2 pointnet-vafp=91.1 pointnet2-none=90.7 pointnet2-vafp=93.3 \
  dgcnn-none=92.9 dgcnn-vafp=93.7 curvenet-none=93.8 curvenet-vafp=94.1)
$(call table,v2gd-table2,MV-V2GD Table 2: part segmentation,\
  pointnet-parts-none=83.7 pointnet-parts-vafp=85.9 pointnet2-parts-none=85.1 pointnet2-parts-vafp=86.4 \
  dgcnn-parts-none=85.1 dgcnn-parts-vafp=86.8)
$(call table,v2gd-table3,MV-V2GD Table 3: learning without labels,\
  foldingnet-none=88.4 foldingnet-autoencoder=89.1 foldingnet-frozen=88.8)
$(call table,v2gd-table4,MV-V2GD Table 4: fewer views,\
  pointnet-views6=91.0 pointnet-views4=90.8 pointnet-random-view=90.7 \
  pointnet2-views6=93.0 pointnet2-views4=92.9 pointnet2-random-view=92.7 \
  dgcnn-views6=93.4 dgcnn-views4=93.2 dgcnn-random-view=93.3)
$(call table,v2gd-table5,MV-V2GD Table 5: the task weight,\
  pointnet-weight0.01=81.9 pointnet-weight1.0=90.8 pointnet2-weight0.01=83.5 pointnet2-weight1.0=92.9 \
  dgcnn-weight0.01=87.1 dgcnn-weight1.0=93.2)
$(call table,v2gd-table6,MV-V2GD Table 6: pictures of points,\
  pointnet-points=91.2 pointnet2-points=93.0 dgcnn-points=93.5)
$(call table,v2gd-table7,MV-V2GD Table 7: teachers from scratch,\
  pointnet-vafp=91.1 pointnet-scratch=91.5 pointnet2-vafp=93.3 pointnet2-scratch=92.9 dgcnn-vafp=93.7 dgcnn-scratch=93.6)
$(call table,v2gd-table8,MV-V2GD Table 8: logit and feature distillation,\
  pointnet-logit=90.2 pointnet-feature=90.4 pointnet2-logit=92.5 pointnet2-feature=92.8 \
  dgcnn-logit=93.0 dgcnn-feature=93.2)
