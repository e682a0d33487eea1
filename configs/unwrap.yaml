# Removes what DataParallel, DistributedDataParallel, torch.compile, FSDP and activation
# checkpointing add to names, in models and optimizers alike. A checkpoint without wrappers stays
# as it is.
#
#   shardwright convert wrapped.pt plain.safetensors --policy unwrap
rules:
  - unwrap
