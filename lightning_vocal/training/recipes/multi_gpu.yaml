# Goes on top of nsf_hifigan, to train on all of a machine's GPUs.
#   lightning-vocal fit --recipe nsf_hifigan --recipe multi_gpu \
#     --data.paths RECORDINGS --out RUN
format_version: 1
data:
  init_args:
    batch_size: 8  # on each GPU

trainer:
  devices: auto
  strategy:
    class_path: lightning_vocal.GANDDPStrategy
