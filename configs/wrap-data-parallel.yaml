# Names a model's weights as DataParallel and DistributedDataParallel expect them: with exactly one
# leading "module", whatever wrappers they had. Every name gets the prefix, so of a training
# snapshot select the model:
#
#   shardwright convert snapshot.pt wrapped.safetensors --select model --policy wrap-data-parallel
rules:
  - unwrap
  - add_prefix: module
