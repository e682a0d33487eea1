# A Lightning snapshot to the bare weights of the network in its `model` attribute.
select: state_dict
rules:
  - unwrap
  - strip_prefix: model
    optional: true
