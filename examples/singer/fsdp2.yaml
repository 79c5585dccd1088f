# Goes on top of one_device.yaml, to shard the singer across two GPUs or, without any, two CPU processes.
#   lightning-vocal fit -c examples/singer/one_device.yaml -c examples/singer/fsdp2.yaml --out RUN
format_version: 1
data:
  init_args:
    batch_size: 16  # on each device

trainer:
  devices: 2
  strategy:
    class_path: lightning_vocal.FSDP2Strategy
    init_args:
      wrap: [examples.singer.model.Block]
