# Goes on top of nsf_hifigan.yaml, to train on all of a machine's GPUs.
#   lightning-vocal fit -c examples/vocoder/nsf_hifigan.yaml -c examples/vocoder/multi_gpu.yaml \
#     --data.paths RECORDINGS --out RUN
format_version: 1
data:
  init_args:
    batch_size: 8  # on each GPU

trainer:
  devices: auto
  strategy:
    class_path: lightning_vocal.GANDDPStrategy
